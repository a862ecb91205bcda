"""A text embedder's bundle."""

import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from etkit.errors import UsageError, require_type
from etkit.inputs.texts import TextReader
from etkit.runtime.loaded import Loaded
from etkit.spec.embedding import METHOD

_AT_ONCE = 64  # texts that are tokenized together


class Embedder(Loaded):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        assert self.manifest.embedding is not None
        self.dimension = self.manifest.embedding.dimension
        self.reader = TextReader(self.tokenizer, self.manifest.embedding, self.manifest.limits.context)

    def embed(
        self, texts: str | Iterable[str], prompt_name: str | None = None, *, prompt: str | None = None
    ) -> np.ndarray:
        """Float32 [texts, dimension]. Each text follows the named prompt, your own `prompt`, or the default one."""
        blocks = self.embed_in_blocks([texts] if isinstance(texts, str) else texts, prompt_name, prompt)
        return np.concatenate([np.zeros((0, self.dimension), np.float32), *blocks])

    def embed_in_blocks(
        self, texts: Iterable[str], prompt_name: str | None, prompt: str | None
    ) -> Iterator[np.ndarray]:
        """The same rows, some at a time."""
        require_type("texts", texts, Iterable, "a text, or a list of texts")
        require_type("prompt", prompt, str | None, "the text to put before each")
        if prompt is not None and prompt_name is not None:
            raise UsageError("A prompt and a prompt's name are both given.", "Give one of them.")
        opening, waiting = self.reader.prompt(prompt_name) if prompt is None else prompt, iter(texts)
        while block := list(itertools.islice(waiting, _AT_ONCE)):
            for text in block:
                _require_text(text)
            with self.running():
                method = self.programs[METHOD]
                rows = [method(*inputs).numpy() for inputs in self.reader.inputs(block, opening)]
            yield np.concatenate(rows)


def _require_text(text: str) -> None:
    require_type("texts", text, str, "a text, or a list of texts")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise UsageError(f"The text {text[:40]!a} is not valid Unicode.", "Give it as UTF-8.") from error
