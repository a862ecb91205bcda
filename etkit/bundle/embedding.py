"""What an app has to do to a text before an embedder's `forward`, and the tokenizer file that it does it with."""

import json
from pathlib import Path
from typing import Any

import tokenizers

from etkit.bundle.pieces import TEXT, Examples
from etkit.bundle.tokenizer import REPAIRED_FILE, SAMPLES, device_tokenizer
from etkit.inputs.texts import TextReader
from etkit.spec.device import PromptPieces, Tokenizer


def text_pieces(reader: TextReader) -> tuple[PromptPieces, Examples]:
    """A form for each named prompt, and one called "" for none; and texts to try a tokenizer on."""
    prompts = {"": reader.prompt(None)} | {
        name: text for name, text in reader.prompts.items() if text or reader.prompt(None)
    }
    opening, closing = ("", "") if reader.embedding.message_form else _special_tokens(reader.tokenizer)
    turns, examples = {}, []
    for form, prompt in prompts.items():
        before, _, after = reader.whole(TEXT, prompt).partition(TEXT)
        turns[form] = {"before_text": opening + before, "after_text": after + closing}
        for text, (ids, _) in zip(SAMPLES, reader.inputs(SAMPLES, prompt, may_cut=True), strict=True):
            if ids.shape[1] < reader.context:
                examples.append((opening + before + text + after + closing, ids[0].tolist()))
    pieces = PromptPieces(
        turns=turns,
        special_tokens=[],
        history_is_rewritten=False,
        dates={},
        closing_tokens={form: len(reader.closing_ids(prompt)) for form, prompt in prompts.items()},
        unpooled_tokens={form: reader.unpooled(prompt) for form, prompt in prompts.items()},
    )
    return pieces, examples


def _special_tokens(tokenizer: Any) -> tuple[str, str]:
    """Those that the tokenizer puts before and after a text. Before it may also go the space that starts a word."""
    encoded = tokenizer("A", return_special_tokens_mask=True)
    names, is_special = tokenizer.convert_ids_to_tokens(encoded["input_ids"]), encoded["special_tokens_mask"]
    first, last = is_special.index(0), len(names) - is_special[::-1].index(0)
    return "".join(names[:first]) + (" " if names[first].startswith("▁") else ""), "".join(names[last:])


def text_tokenizer(folder: Path, tokenizer: Any, examples: Examples) -> Tokenizer:
    """Apps differ in whether their tokenizer adds special tokens, pads and cuts. This file does none of that."""
    if not (folder / "tokenizer.json").is_file():
        return Tokenizer(file=None, notes=["This tokenizer has no tokenizer.json."])
    fields = json.loads((folder / "tokenizer.json").read_bytes())
    kind = fields["model"].get("type", "BPE")
    if kind == "BPE":
        return device_tokenizer(folder, tokenizer, examples)
    text = json.dumps(fields | {"post_processor": None, "truncation": None, "padding": None}, ensure_ascii=False)
    plain = tokenizers.Tokenizer.from_str(text)
    for sample, ids in examples:
        if plain.encode(sample).ids != ids:
            note = f"Between its pieces, {sample!r} gets other ids than in transformers."
            return Tokenizer(file=None, notes=[f"{note} An app needs a tokenizer of its own."])
    (folder / REPAIRED_FILE).write_text(text, encoding="utf-8")
    notes = [
        "It adds no special tokens, and neither pads nor cuts: the pieces below have the tokens.",
        f"It is {kind}, which React Native's tokenizer has and ExecuTorch's own lacks. "
        "It was checked with Hugging Face's `tokenizers`.",
    ]
    return Tokenizer(file=REPAIRED_FILE, notes=notes)
