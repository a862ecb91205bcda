"""Make sure that ExecuTorch's C++ tokenizer gives transformers' ids, and repair its file where it doesn't."""

import copy
import json
import subprocess
import sys
import unicodedata
from pathlib import Path
from typing import Any

from etkit.bundle.pieces import Examples
from etkit.spec.device import Tokenizer

REPAIRED_FILE = "device_tokenizer.json"
SAMPLES = [
    "It's 10:45, and we've sold 1,234,567 units (up 3.5%).",
    "Un café à Zürich, señor? Łódź, İstanbul, Việt Nam",
    "パンを食べます。한국어를 배워요. 今天天气很好。",
    "Привет, мир! Γειά σου. مرحبا بالعالم שלום",
    "नमस्ते दुनिया สวัสดี 🙂👍🏽",
    "def f(x):\n    return x['a']  # two spaces\n\n\tdone",
    "Name   Count\n\n\n\nfig" + " " * 11 + "3\t\t\tripe",
]
_ADDING_TOKENS = {"BertProcessing", "RobertaProcessing"}
_UNICODE_FORMS = ("NFC", "NFKC", "NFD", "NFKD")
# In a process of its own, since the tokenizer aborts on some files.
_ENCODE = """
import json, sys
import pytorch_tokenizers.pytorch_tokenizers_cpp as cpp
tokenizer = cpp.Tekken() if sys.argv[1].endswith("tekken.json") else cpp.HFTokenizer()
tokenizer.load(sys.argv[1])
print(json.dumps([tokenizer.encode(text, 0, 0) for text in json.load(sys.stdin)]))
"""


def device_ids(file: Path, texts: list[str]) -> list[list[int]] | None:
    """The C++ tokenizer's ids, or None if it can't use the file."""
    child = subprocess.run(
        [sys.executable, "-c", _ENCODE, file], input=json.dumps(texts), capture_output=True, text=True, check=False
    )
    return None if child.returncode else json.loads(child.stdout.splitlines()[-1])


def device_tokenizer(folder: Path, tokenizer: Any, prompts: Examples, size: int = 0) -> Tokenizer:
    """With `size`, the file gets at least that many tokens."""
    result = Tokenizer(file="tekken.json")
    if not (folder / "tekken.json").is_file():
        if not (folder / "tokenizer.json").is_file():
            return Tokenizer(file=None, notes=["This tokenizer has no tokenizer.json."])
        original = json.loads((folder / "tokenizer.json").read_bytes())
        repaired, result = _repaired(original, range(len(tokenizer), size))
        if result.file == REPAIRED_FILE:
            (folder / REPAIRED_FILE).write_text(json.dumps(repaired, ensure_ascii=False), encoding="utf-8")
    # The space that some tokenizers put before a text is part of the prompt's pieces.
    first_token = tokenizer.convert_ids_to_tokens(tokenizer.encode("A", add_special_tokens=False))[0]
    lead = " " if first_token.startswith("▁") else ""
    examples = [*prompts, *((lead + text, tokenizer.encode(text, add_special_tokens=False)) for text in SAMPLES)]
    form: Any = result.normalize
    texts = [unicodedata.normalize(form, text) if form else text for text, _ in examples]
    found = device_ids(folder / str(result.file), texts)
    wrong = [text for (text, ids), own in zip(examples, found or [], strict=False) if ids != own]
    if found is None or wrong:
        (folder / REPAIRED_FILE).unlink(missing_ok=True)
        problem = f"gives other ids than transformers for {wrong[0]!r}" if wrong else "can't load this tokenizer"
        return Tokenizer(file=None, notes=[f"ExecuTorch's tokenizer {problem}. An app needs a tokenizer of its own."])
    return result


def _repaired(original: dict[str, Any], fillers: range) -> tuple[dict[str, Any], Tokenizer]:
    fields, result = copy.deepcopy(original), Tokenizer(file="tokenizer.json")
    normalizers = _steps(fields.get("normalizer"), "normalizers")
    splitters = _steps(fields.get("pre_tokenizer"), "pretokenizers")
    for step in list(normalizers):
        if step["type"] in _UNICODE_FORMS:
            normalizers.remove(step)
            result.normalize = step["type"]
            result.notes.append(f"{step['type']} is left to the app: ExecuTorch's drops accents and vowels.")
        elif step["type"] == "Prepend":
            normalizers.remove(step)
            result.notes.append("No space is put before a segment: the prompt's pieces have theirs.")
    for step in list(splitters):
        if step["type"] == "Metaspace":
            normalizers.append({"type": "Replace", "pattern": {"String": " "}, "content": step["replacement"]})
            word = "{0}[^{0}]*|[^{0}]+".format(step["replacement"])
            split = {"type": "Split", "pattern": {"Regex": word}, "behavior": "Isolated", "invert": False}
            index = splitters.index(step)
            splitters[index : index + 1] = [split] if step.get("split", True) else []
            result.notes.append("Metaspace, which ExecuTorch lacks, is written as a replacement.")
    templates = [step.get("single", []) for step in _steps(fields.get("post_processor"), "processors")]
    kinds = {step["type"] for step in _steps(fields.get("post_processor"), "processors")}
    if any("SpecialToken" in part for template in templates for part in template) or kinds & _ADDING_TOKENS:
        fields["post_processor"] = None
        result.notes.append("It adds no BOS, whatever `num_bos` is: the prompt's pieces have it.")
    if runs := _added_runs_of_spaces(fields):
        fields["added_tokens"] = [token for token in fields["added_tokens"] if token not in runs]
        result.notes.append("Runs of spaces are plain tokens: ExecuTorch's merges never build an added one.")
    if fields.get("truncation") or fields.get("padding"):
        fields["truncation"] = fields["padding"] = None
        result.notes.append("It neither pads nor cuts a text.")
    if fillers:
        flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False) | {"special": True}
        fields["added_tokens"] += [{"id": token, "content": f"<|{token}|>"} | flags for token in fillers]
        result.notes.append("It has a token for each of the model's logits, as React Native needs.")
    if result.notes:
        result.file = REPAIRED_FILE
        fields["normalizer"] = {"type": "Sequence", "normalizers": normalizers} if normalizers else None
        fields["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": splitters} if splitters else None
    return fields, result


def _added_runs_of_spaces(fields: dict[str, Any]) -> list[dict[str, Any]]:
    """Gemma's. Text has spaces where they have the mark for one, so only the merges ever give them."""
    vocabulary = fields["model"].get("vocab", {})
    added = (token for token in fields["added_tokens"] if not token["special"])
    return [token for token in added if "▁" in token["content"] and token["content"] in vocabulary]


def _steps(component: dict[str, Any] | None, key: str) -> list[dict[str, Any]]:
    if component is None:
        return []
    if component["type"] != "Sequence":
        return [component]
    return [step for part in component[key] for step in _steps(part, key)]
