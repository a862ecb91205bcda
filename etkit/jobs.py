"""The steps of an export that differ with the model's task."""

from abc import ABC, abstractmethod
from pathlib import Path

from etkit import progress
from etkit.bundle import assistant
from etkit.bundle.embedding import text_pieces, text_tokenizer
from etkit.bundle.pieces import NO_PIECES, prompt_pieces
from etkit.bundle.stops import Stops, stops
from etkit.bundle.tokenizer import device_tokenizer
from etkit.capture import families
from etkit.capture.embedding import Embedder, trace_embedder
from etkit.capture.families.base import Family, Recognizer
from etkit.capture.methods import Methods, trace_methods
from etkit.capture.speech import trace_recognizer
from etkit.checkpoint.diagnosis import checkpoint_blamed_first, refuse_unusable_prompts
from etkit.checkpoint.model import Checkpoint
from etkit.inputs.dialect import Dialect
from etkit.inputs.prompts import Prompter
from etkit.inputs.texts import TextReader
from etkit.quantize.examples.base import Examples
from etkit.quantize.examples.embedding import Texts
from etkit.quantize.examples.generation import Conversations
from etkit.quantize.examples.speech import Recordings
from etkit.spec.device import PromptPieces, Tokenizer
from etkit.spec.recipe import FAMILY_KEYS, LENGTH_KEYS, Recipe
from etkit.spec.tasks import EMBEDDING, GENERATION, SPEECH, Task, kind_of


class Job(ABC):
    """Making one traces the model."""

    def __init__(self, checkpoint: Checkpoint, family: Family, is_for_apps: bool) -> None:
        self.checkpoint, self.family, self._is_for_apps = checkpoint, family, is_for_apps
        with progress.stage("Tracing"), checkpoint_blamed_first(checkpoint):
            self.methods = self._trace()

    @abstractmethod
    def _trace(self) -> Methods: ...

    @abstractmethod
    def examples(self) -> Examples: ...

    @abstractmethod
    def stops(self) -> Stops: ...

    @abstractmethod
    def for_apps(self, folder: Path) -> tuple[Tokenizer, PromptPieces]:
        """Check the tokenizer in `folder` as an app would load it, and cut the prompts into fixed pieces."""


def traced(checkpoint: Checkpoint, recipe: Recipe, is_for_apps: bool) -> Job:
    kind = Embedder if checkpoint.sentences else families.chosen(checkpoint.model.config.to_dict(), recipe.encoders)
    if kind.task != GENERATION:
        for key in ("encoders", "draft"):
            recipe.set_aside(key, f"this model is {kind_of(kind.task)}")
    for key in FAMILY_KEYS - kind.recipe_keys:
        recipe.set_aside(key, "this model has no encoder whose input it could set")
    for key in LENGTH_KEYS - kind.length_keys:
        recipe.set_aside(key, f"this model is {kind_of(kind.task)}")
    if not kind.takes_embeddings:
        recipe.set_aside("split", "it gives each encoder of a language model a file of its own, and here is none")
    return _JOBS[kind.task](checkpoint, kind(checkpoint.model, checkpoint.processor, recipe), is_for_apps)


class _Generation(Job):
    def __init__(self, checkpoint: Checkpoint, family: Family, is_for_apps: bool) -> None:
        super().__init__(checkpoint, family, is_for_apps)
        self._prompter = Prompter(checkpoint.processor, self.methods.media, self.methods.limits.context)
        refuse_unusable_prompts(checkpoint, self._prompter)

    def _trace(self) -> Methods:
        return trace_methods(self.family, len(self.checkpoint.tokenizer), self._is_for_apps)

    def examples(self) -> Examples:
        return Conversations(self.family, self.methods, self._prompter)

    def stops(self) -> Stops:
        return stops(self.checkpoint.model.generation_config, self._prompter)

    def for_apps(self, folder: Path) -> tuple[Tokenizer, PromptPieces]:
        prompter, (tokens, texts) = self._prompter, self.stops()
        dialect = Dialect(prompter, self.checkpoint.model.config.model_type, [*tokens.values(), *texts])
        pieces, examples = prompt_pieces(prompter, lambda plain: assistant.add_pieces(plain, prompter, dialect))
        if "first" not in pieces["turns"]:
            progress.notice(NO_PIECES)
        return device_tokenizer(folder, self.checkpoint.tokenizer, examples), pieces


class _Speech(Job):
    family: Recognizer

    def _trace(self) -> Methods:
        return trace_recognizer(self.family, self._is_for_apps)

    def examples(self) -> Examples:
        return Recordings(self.family, self.methods)

    def stops(self) -> Stops:
        return {self.checkpoint.tokenizer.eos_token_id: self.checkpoint.tokenizer.eos_token}, []

    def for_apps(self, folder: Path) -> tuple[Tokenizer, PromptPieces]:
        tokenizer = device_tokenizer(folder, self.checkpoint.tokenizer, [], self.checkpoint.model.config.vocab_size)
        return tokenizer, PromptPieces(turns={}, special_tokens=[], history_is_rewritten=False, dates={})


class _Embedding(Job):
    def _trace(self) -> Methods:
        assert self.checkpoint.sentences is not None
        return trace_embedder(self.family, self.checkpoint.sentences)

    @property
    def _reader(self) -> TextReader:
        assert self.methods.embedding is not None
        return TextReader(self.checkpoint.tokenizer, self.methods.embedding, self.methods.limits.context)

    def examples(self) -> Examples:
        return Texts(self.methods, self._reader, self.family.recipe.calibration)

    def stops(self) -> Stops:
        return {}, []

    def for_apps(self, folder: Path) -> tuple[Tokenizer, PromptPieces]:
        pieces, examples = text_pieces(self._reader)
        return text_tokenizer(folder, self.checkpoint.tokenizer, examples), pieces


_JOBS: dict[Task, type[Job]] = {GENERATION: _Generation, SPEECH: _Speech, EMBEDDING: _Embedding}
