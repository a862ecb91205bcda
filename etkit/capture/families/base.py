"""The generic family, and the points at which another can differ from it."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from etkit.capture import substitutes
from etkit.capture.step import Step
from etkit.checkpoint.parts import Loading
from etkit.graph.dims import Size
from etkit.graph.ir import TensorType
from etkit.spec.media import Medium
from etkit.spec.recipe import LENGTH_KEYS, Recipe
from etkit.spec.speech import Speech
from etkit.spec.tasks import GENERATION, SPEECH, Task


@dataclass
class Function:
    """A function of tensors, to be traced for every value of the sizes in their shapes."""

    call: Callable[..., Tensor]
    input: TensorType
    sizes: dict[Size, range] = field(default_factory=dict)
    further_inputs: tuple[TensorType, ...] = ()


@dataclass
class Encoder:
    medium: Medium
    encode: Callable[[Tensor], Tensor]  # one tile or chunk, to its embeddings [1, N, width + extra_channels]
    preprocessor: Function | None = None  # an app's raw data, to the encoder's input


class Family:
    """A decoder that takes token ids."""

    task: ClassVar[Task] = GENERATION
    auto_class: ClassVar[str] = Loading.auto_class
    has_encoders: ClassVar[bool] = False
    takes_embeddings: ClassVar[bool] = False
    context: ClassVar[int] = 2048  # the default
    recipe_keys: ClassVar[frozenset[str]] = frozenset()  # those that only some families read
    length_keys: ClassVar[frozenset[str]] = LENGTH_KEYS

    def __init__(self, model: Any, processor: Any, recipe: Recipe) -> None:
        self.model, self.processor, self.recipe = model, processor, recipe

    @contextlib.contextmanager
    def adapted(self) -> Iterator[None]:
        """Replace, while the model is traced, whatever of it can't be traced as it is."""
        yield

    def attends_by_itself(self) -> bool:
        """Whether the model computes attention without transformers' interface."""
        return substitutes.attends_by_itself(self.model)

    def decode(self, step: Step, inputs: Tensor, **kwargs: Any) -> Tensor:
        """Logits for `inputs`: token ids here, embeddings in a multimodal family."""
        kwargs.setdefault("position_ids", step.position[None])
        if not (self.has_encoders or substitutes.masks_its_states(self.model)):
            # As with a static cache. Some models would make one from the cache's length, which is no number here.
            kwargs.setdefault("attention_mask", torch.ones(1, step.context, dtype=torch.int64))
        kwargs["inputs_embeds" if self.takes_embeddings else "input_ids"] = inputs
        return self.model(cache=step, use_cache=True, **kwargs).logits


class Multimodal(Family):
    """A decoder that takes embeddings, and encoders whose outputs stand in for placeholder tokens."""

    auto_class = "AutoModelForImageTextToText"
    has_encoders = takes_embeddings = True
    context = 4096
    # Channels after an embedding's own. The stock runner passes nothing but embeddings and positions, so these
    # carry whatever else the decoder has to know of a token. `embed` gives a text token's.
    extra_channels = 0

    @classmethod
    def has_towers(cls, config: dict[str, Any]) -> bool:
        """Whether a model of this config has any encoder."""
        return True

    @classmethod
    def for_text(cls) -> type[Family]:
        """The family of the same checkpoint without its encoders. By default it keeps the processor's template."""
        return type(cls.__name__, (Family,), {"auto_class": cls.auto_class, "has_encoders": True})

    def embed(self, input_ids: Tensor) -> Tensor:
        embeddings = self.model.get_input_embeddings()(input_ids)
        return F.pad(embeddings, (0, self.extra_channels)) if self.extra_channels else embeddings

    def encoders(self, context: int) -> list[Encoder]:
        """One for each modality. `context` is the number of positions that their embeddings can share."""
        raise NotImplementedError


class Recognizer(Family):
    """An encoder of one window of sound, and a decoder that attends to its output, which it gets as `encoded`."""

    task = SPEECH
    auto_class = "AutoModelForSpeechSeq2Seq"
    has_encoders = True
    length_keys = frozenset()

    def speech(self) -> Speech:
        raise NotImplementedError

    def features(self, samples: Tensor) -> Tensor:
        """The encoder's input, of up to one window of samples."""
        raise NotImplementedError

    def encode(self, features: Tensor) -> Tensor:
        raise NotImplementedError

    def trained_context(self) -> int:
        raise NotImplementedError
