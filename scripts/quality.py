"""Print the tables of docs/quantization.md: each real checkpoint in each scheme, measured on its .pte.

python scripts/quality.py --text WIKITEXT2_VALID schemes FOLDER PHOTO        # bundles already in FOLDER are used again
python scripts/quality.py --text WIKITEXT2_VALID held-out MODEL FOLDER...    # each FOLDER has a model.pte of MODEL
"""

import argparse
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from peers import peer_method
from torch import Tensor

import etkit
from etkit.inputs.messages import Message
from etkit.spec.recipe import read
from etkit.verification.cases import Case
from etkit.verification.compare import reference_logits, run_bundle
from etkit.verification.metrics import Errors
from etkit.verification.text import WINDOW, score_text, windows

_TOKENS = 1024
SCHEMES: dict[str, dict[str, Any]] = {
    "none": {"quantize": "none"},
    "int8": {"quantize": "int8"},
    "int4": {"quantize": "int4"},
    "int4, not calibrated": {"quantize": "int4", "calibration": "none"},
}


def exported(folder: Path, recipe: str, scheme: str) -> Path:
    bundle = folder / f"{recipe} {scheme}"
    return bundle if bundle.exists() else etkit.export(recipe, output=bundle, check=False, **SCHEMES[scheme])


def row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def megabytes(file: Path) -> str:
    return f"{file.stat().st_size / 1e6:,.0f}"


def text_table(folder: Path, text: Path, image: Path) -> None:
    row("Recipe", "Scheme", "MB", "KL", "Top-1", "Perplexity", "KL with pictures")
    row(*["---"] * 7)
    for recipe in ("smollm2", "gpt2", "smolvlm"):
        loader = transformers.AutoModelForImageTextToText if recipe == "smolvlm" else transformers.AutoModelForCausalLM
        original, cases = loader.from_pretrained(read(recipe).model, dtype=torch.float32), None
        for scheme in SCHEMES:
            bundle = exported(folder, recipe, scheme)
            model = etkit.load(bundle)
            score, pictures = score_text(model, original, text, _TOKENS).summary(), ""
            if model.manifest.media:
                cases = cases or list(picture_cases(model, original, image))
                kl = [
                    Errors.between(torch.cat(run_bundle(model, case).logits), expected).kl for case, expected in cases
                ]
                pictures = f"{np.concatenate(kl).mean():.2g}"
            figures = f"{score['kl']:.2g}", f"{score['top1']:.1%}", f"{score['perplexity']:.1f}"
            row(f"`{recipe}`", scheme, megabytes(bundle / "model.pte"), *figures, pictures)


def picture_cases(model: Any, original: Any, image: Path) -> Iterator[tuple[Case, Tensor]]:
    """The original's own descriptions of a photograph and of its four quarters."""
    [whole] = model.prompter.read([image])
    width, height = whole.width // 2, whole.height // 2
    for picture in (whole, *(whole.crop((x, y, x + width, y + height)) for x in (0, width) for y in (0, height))):
        inputs = model.prompter.chat([Message("user", "Describe this picture in detail.", [picture], detail="low")])
        out = original.generate(
            **inputs, max_new_tokens=64, do_sample=False, return_dict_in_generate=True, output_logits=True
        )
        yield (
            Case("picture", inputs, 64, out.sequences[0, inputs["input_ids"].shape[1] :].tolist()),
            torch.cat(out.logits),
        )


def held_out_table(model: str, files: dict[str, Path], text: Path) -> None:
    """The KL of anyone's .pte files of `model`."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    original = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    chats = json.loads(Path(__file__).with_name("held_out_chat.json").read_bytes())
    prompts = [
        tokenizer.apply_chat_template([{"role": "user", "content": q}], add_generation_prompt=True) for q, _ in chats
    ]
    kinds = {
        "Prose": list(windows(text, tokenizer, WINDOW, 1024)),
        "Code": list(windows(Path(json.decoder.__file__), tokenizer, WINDOW, 1024)),
        "Chat": [
            (prompt["input_ids"], tokenizer.encode(answer)) for prompt, (_, answer) in zip(prompts, chats, strict=True)
        ],
    }
    expected = {kind: original_logits(original, texts) for kind, texts in kinds.items()}
    del original
    row("", "MB", *kinds, "Mean")
    row(*["---"] * 6)
    torch.set_num_threads(1)
    for name, file in files.items():
        call, bound = peer_method(file)
        kl = []
        for kind, texts in kinds.items():
            logits = torch.stack([x for start, rest in texts for x in forced(call, bound, start, rest)])
            kl.append(np.mean(Errors.between(logits, expected[kind]).kl))
        row(name, megabytes(file), *(f"{value:.3f}" for value in (*kl, np.mean(kl))))
        del call


def original_logits(original: Any, texts: list[tuple[list[int], list[int]]]) -> Tensor:
    return torch.cat([reference_logits(original, {"input_ids": torch.tensor([a])}, rest, None) for a, rest in texts])


def forced(call: Callable[[Tensor, int], Tensor], bound: int, start: list[int], rest: list[int]) -> Iterator[Tensor]:
    yield [call(torch.tensor([start[at : at + bound]]), at) for at in range(0, len(start), bound)][-1]
    yield from (call(torch.tensor([[token]]), position) for position, token in enumerate(rest[:-1], len(start)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--text", type=Path, required=True)
    commands = parser.add_subparsers(dest="command", required=True)
    schemes, held_out = commands.add_parser("schemes"), commands.add_parser("held-out")
    schemes.add_argument("folder", type=Path)
    schemes.add_argument("image", type=Path)
    held_out.add_argument("model")
    held_out.add_argument("folders", type=Path, nargs="+")
    args = parser.parse_args()
    if args.command == "schemes":
        text_table(args.folder, args.text, args.image)
    else:
        held_out_table(args.model, {folder.name: folder / "model.pte" for folder in args.folders}, args.text)


if __name__ == "__main__":
    main()
