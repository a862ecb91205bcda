"""Join tokens into text. The binding fails on a token that holds part of a character, so it decodes none."""

import atexit
import functools
import json
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pytorch_tokenizers import pytorch_tokenizers_cpp as tokenizers

# Byte-level BPE writes each byte as a printable character.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTES = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + n): byte for n, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))
}


@functools.cache
def load_tokenizer(path: str) -> Any:
    tokenizer = tokenizers.Tekken() if path.endswith("tekken.json") else tokenizers.HFTokenizer()
    tokenizer.load(path)
    return tokenizer


def encoder(path: str) -> Callable[[str], list[int]]:
    """The stock runners don't say how many positions a text would take."""
    return lambda text: load_tokenizer(path).encode(text, 0, 0)


def undecoded(file: Path) -> tuple[str, Callable[[list[str]], str]]:
    """A tokenizer file whose tokens come out as the vocabulary spells them, and the function that decodes those."""
    if file.name.endswith("tekken.json"):
        return str(file), "".join
    fields = json.loads(file.read_bytes())
    is_byte_level = "ByteLevel" in json.dumps(fields["decoder"])
    literal = {token["content"] for token in fields["added_tokens"]}
    scratch = tempfile.TemporaryDirectory()
    atexit.register(scratch.cleanup)
    copy = Path(scratch.name, "tokenizer.json")
    copy.write_text(json.dumps(fields | {"decoder": None}))

    def to_bytes(token: str) -> bytes:
        if token in literal:
            return token.encode()
        if is_byte_level:
            return bytes(_BYTES[character] for character in token)
        return bytes.fromhex(token[3:5]) if re.fullmatch("<0x[0-9A-F]{2}>", token) else token.replace("▁", " ").encode()

    return str(copy), lambda tokens: b"".join(map(to_bytes, tokens)).decode(errors="replace")
