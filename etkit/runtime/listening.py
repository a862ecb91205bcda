"""A recognizer's two methods: it hears one window, and then decodes any number of sequences about it."""

from collections.abc import Mapping

import torch
from torch import Tensor

from etkit.inputs.stitching import Method, Prompt
from etkit.runtime.decoder import Decoder
from etkit.spec.manifest import Manifest
from etkit.spec.speech import DECODER, ENCODER


class Listener:
    def __init__(self, programs: Mapping[str, Method], manifest: Manifest) -> None:
        assert manifest.speech is not None
        self._programs, self._speech = programs, manifest.speech
        self._features = self._encoded = torch.empty(0)
        self.decoder = Decoder({DECODER: self._decode}, manifest)

    def hear(self, features: Tensor) -> None:
        """The window that was heard last is not encoded again."""
        features = features.to("cpu", torch.float32)
        if not torch.equal(features, self._features):
            self.decoder.forget()
            self._encoded, self._features = self._programs[ENCODER](features), features.clone()

    def logits_after(self, tokens: list[int]) -> Tensor:
        """[1, V]. Only the tokens that the cache lacks are computed."""
        return self.decoder.prefill(Prompt(torch.tensor(tokens), []), reuse=True)

    def likeliest_language(self) -> str | None:
        """None for a model of one language."""
        languages, logits = self._speech.languages, self.logits_after([self._speech.start_token])[0].numpy()
        return max(languages, key=lambda code: logits[languages[code]], default=None)

    def _decode(self, token: Tensor, position: Tensor) -> Tensor:
        return self._programs[DECODER](token, position, self._encoded)
