"""The decoder and its cache: prefill in chunks, then a token at a time."""

from collections.abc import Hashable, Mapping

import numpy as np
import torch
from torch import Tensor

from etkit.errors import UsageError
from etkit.inputs.stitching import Method, Prompt, Stitcher, cut_before, is_placeholder
from etkit.spec.manifest import Manifest


class Decoder:
    def __init__(self, programs: Mapping[str, Method], manifest: Manifest) -> None:
        self._programs, self._media, self._limits = programs, manifest.media, manifest.limits
        self._vocab_size, self._method = manifest.vocab_size, manifest.decoder_method
        self._prompt = Prompt(torch.empty(0, dtype=torch.int64), [])
        self._keys: list[Hashable] = []  # what the cache holds at each position
        self._reached = 0  # the furthest position written since position 0, by a call that finished or not
        self._long = False  # LongRoPE's second set of frequencies is in use
        self.prefilled = 0  # the positions that the last prefill had to compute

    def prefill(self, prompt: Prompt, reuse: bool = False) -> Tensor:
        """Logits [1, V] after `prompt`. With `reuse`, its start is taken from the cache as far as that has it."""
        length, limits = len(prompt.input_ids), self._limits
        if length > limits.context:
            raise UsageError(
                f"The prompt takes {length:,} positions, and this bundle's context is {limits.context:,}.",
                "Shorten it, or export with a larger --context.",
            )
        text = prompt.input_ids[~is_placeholder(prompt.input_ids, self._media)]
        outside = text[(text < 0) | (text >= self._vocab_size)]
        if len(outside):
            raise UsageError(
                f"The token id {int(outside[0])} is not in this model's vocabulary.",
                "Leave that token out, or resize the model's table for it.",
            )
        keys, long = prompt.keys(), length > (limits.recompute_after or length)
        start = self._reusable(prompt, keys) if reuse and long == self._long else 0
        self._prompt, self._keys, self._long, self.prefilled = prompt, keys[:start], long, length - start
        self._reached = self._reached if start else 0
        stitcher = Stitcher(prompt, self._programs, self._media) if self._media else None
        for chunk in prompt.chunks(start, limits.max_input_length):
            logits = self._call(stitcher.embed(chunk) if stitcher else prompt.input_ids[None, chunk], keys[chunk])
        return logits

    def forget(self) -> None:
        """The cache's contents no longer follow from the tokens."""
        self._keys = []

    def step(self, token: int) -> Tensor:
        """Logits [1, V] after one more token."""
        if len(self._keys) == self._limits.recompute_after:  # as transformers does, with the other frequencies
            return self.prefill(self._prompt.followed_by([*self._keys[len(self._prompt.input_ids) :], token]))
        ids = torch.from_numpy(np.array([[token]], np.int64))  # NumPy is the quicker for such small things
        return self._call(self._programs["token_embedding"](ids) if self._media else ids, [token])

    def _call(self, inputs: Tensor, keys: list[Hashable]) -> Tensor:
        start, stop = len(self._keys), len(self._keys) + len(keys)
        self._reached = max(self._reached, stop)
        position = torch.from_numpy(np.arange(start, stop, dtype=np.int64))
        logits = self._programs[self._method](inputs, -1 - position if self._long else position)
        self._keys += keys
        return torch.from_numpy(logits.float().numpy()[0, :, : self._vocab_size])

    def _reusable(self, prompt: Prompt, keys: list[Hashable]) -> int:
        pairs = list(zip(self._keys, keys[:-1], strict=False))  # the last position is computed for its logits
        first_change = next((index for index, (old, new) in enumerate(pairs) if old != new), len(pairs))
        same = cut_before(first_change, prompt.units)
        rewind = self._limits.max_rewind
        return same if rewind is None or self._reached - same <= rewind else 0
