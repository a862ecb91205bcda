"""The generic family, and the points at which another can differ from it."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor

from etkit.bundle.manifest import Media
from etkit.graph.attention import Step
from etkit.graph.dims import Shape
from etkit.recipe import Recipe


@dataclass
class Function:
    """A function of one tensor, to be traced. The lengths bound LENGTH where `shape` has it."""

    call: Callable[[Tensor], Tensor]
    shape: Shape
    dtype: torch.dtype
    max_length: int = 1
    min_length: int = 1


class Family:
    """A decoder that takes token ids."""

    auto_class: ClassVar[str] = "AutoModelForCausalLM"
    modality: ClassVar[Literal["image", "audio"] | None] = None
    context: ClassVar[int] = 2048  # the default
    recipe_keys: ClassVar[frozenset[str]] = frozenset()  # those that only some families read

    def __init__(self, model: Any, processor: Any, recipe: Recipe) -> None:
        self.model, self.processor, self.recipe = model, processor, recipe

    @contextlib.contextmanager
    def adapted(self) -> Iterator[None]:
        """Replace, while the model is traced, whatever of it can't be traced as it is."""
        yield

    def decode(self, step: Step, inputs: Tensor, **kwargs: Any) -> Tensor:
        """Logits for `inputs`: token ids here, embeddings in a multimodal family."""
        kwargs.setdefault("position_ids", step.position[None])
        kwargs["inputs_embeds" if self.modality else "input_ids"] = inputs
        return self.model(cache=step, use_cache=True, **kwargs).logits


class Multimodal(Family):
    """A decoder that takes embeddings, and an encoder whose output stands in for placeholder tokens."""

    auto_class = "AutoModelForImageTextToText"
    context = 4096
    # Channels after an embedding's own. The stock runner passes nothing but embeddings and positions, so these
    # carry whatever else the decoder has to know of a token. They are zero for text.
    extra_channels = 0

    def media(self) -> Media:
        raise NotImplementedError

    def encode(self, unit: Tensor) -> Tensor:
        """The embeddings [1, N, width + extra_channels] of one tile or chunk."""
        raise NotImplementedError

    def preprocessor(self, media: Media) -> Function | None:
        """What turns an app's raw data into the encoder's input."""
        return None
