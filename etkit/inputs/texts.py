"""From texts to an embedder's inputs, as sentence-transformers makes them."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from etkit.errors import UsageError, require_type, suggest
from etkit.spec.embedding import NOT_POOLED, Embedding

_CHARACTERS_PER_TOKEN = 16  # a longer text is read only as far as its tokens reach
_BEYOND = 64  # tokens past the limit: a word that was cut there changes none before it

_OWN_PROMPT = "Its files name none. If its model card asks for one, pass that text with --prompt, or `prompt=`."


class TextReader:
    def __init__(self, tokenizer: Any, embedding: Embedding, context: int) -> None:
        self.prompts, self.tokenizer, self.embedding, self.context = embedding.prompts, tokenizer, embedding, context

    def prompt(self, name: str | None) -> str:
        """The text of a named prompt, or of the default one."""
        require_type("prompt_name", name, str | None, "the name of one of the bundle's prompts")
        if name is not None and name not in self.prompts:
            known = [name for name, text in self.prompts.items() if text]
            raise UsageError(f"This embedder has no prompt '{name}'.", suggest(name, known) if known else _OWN_PROMPT)
        return self.prompts.get(name or self.embedding.default_prompt_name or "", "")

    def inputs(self, texts: Sequence[str], prompt: str, may_cut: bool = False) -> list[tuple[Tensor, Tensor]]:
        """Each text's ids and mask, [1, L]."""
        results, unpooled = [], self.unpooled(prompt)
        for ids in self._ids([self._needed_part(text, prompt) for text in texts], prompt, may_cut):
            mask = np.ones((1, len(ids)), np.int64)
            mask[0, :unpooled] = NOT_POOLED
            results.append((torch.from_numpy(np.array([ids], np.int64)), torch.from_numpy(mask)))
        return results

    def whole(self, text: str, prompt: str) -> str:
        """What the tokenizer is given."""
        form = self.embedding.message_form
        if form is None:
            return prompt + text
        turns = {"system": prompt, "user": text} if prompt else {"user": text}
        messages = [
            {"role": role, "content": said if form == "flat" else [{"type": "text", "text": said}]}
            for role, said in turns.items()
        ]
        return self.tokenizer.apply_chat_template(messages, tokenize=False)

    def closing_ids(self, prompt: str) -> list[int]:
        """Those that follow every text, and that a cut keeps."""
        first, second = self._encoded(["0", "1 2 3 4"], prompt, None)
        pairs = zip(reversed(first), reversed(second), strict=False)
        return [token for token, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)][::-1]

    def unpooled(self, prompt: str) -> int:
        """How many of a text's first tokens are left out of the pooling."""
        if self.embedding.pools_prompt or self.embedding.message_form or not prompt:
            return 0
        [ids] = self._encoded([""], prompt, self.context)
        return len(ids) - (ids[-1] in self.tokenizer.all_special_ids)

    def _ids(self, texts: Sequence[str], prompt: str, may_cut: bool) -> list[list[int]]:
        refuses = not (may_cut or self.embedding.cuts_long_texts)
        encoded = self._encoded(texts, prompt, self.context + refuses)
        for text, ids in zip(texts, encoded, strict=True):
            if not ids:
                raise UsageError(f"The text {text[:40]!r} has no tokens.", "Leave out empty texts.")
            if len(ids) > self.context:
                raise UsageError(
                    f"The text {text[:40]!r}… has more than the {self.context:,} tokens that this bundle takes.",
                    "Shorten it, or export with --context, at which texts are then cut.",
                )
            if len(ids) == self.context and self.embedding.message_form and (closing := self.closing_ids(prompt)):
                ids[-len(closing) :] = closing[-len(ids) :]
        return encoded

    def _encoded(self, texts: Sequence[str], prompt: str, limit: int | None) -> list[list[int]]:
        options = {"truncation": limit is not None, "max_length": limit, "return_token_type_ids": False}
        options |= {"add_special_tokens": not self.embedding.message_form, "return_attention_mask": False}
        return self.tokenizer([self.whole(text, prompt) for text in texts], **options)["input_ids"]

    def _needed_part(self, text: str, prompt: str) -> str:
        size, enough = self.context * _CHARACTERS_PER_TOKEN, self.context + _BEYOND
        while size < len(text):
            part = text[-size:] if self.tokenizer.truncation_side == "left" else text[:size]
            if len(self._encoded([part], prompt, enough)[0]) == enough:
                return part
            size *= 4
        return text
