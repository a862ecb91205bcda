"""What a bundle is for, and the limits within which it does that."""

from typing import Final, Literal

from pydantic import BaseModel, PositiveInt

from etkit.errors import UsageError

# Named as in transformers' pipelines.
Task = Literal["text-generation", "automatic-speech-recognition", "feature-extraction"]
GENERATION: Final = "text-generation"
SPEECH: Final = "automatic-speech-recognition"
EMBEDDING: Final = "feature-extraction"

_KINDS: dict[Task, tuple[str, list[str]]] = {
    GENERATION: ("a language model", ["generate", "chat"]),
    SPEECH: ("a speech recognizer", ["transcribe"]),
    EMBEDDING: ("a text embedder", ["embed"]),
}


class Limits(BaseModel):
    context: PositiveInt
    stock_context: PositiveInt  # less than `context` only with LongRoPE
    max_input_length: PositiveInt  # tokens or embeddings in one call
    ring_slots: int | None = None  # of the sliding-window layers' cache
    max_rewind: int | None = None  # how many positions the cache can go back; None is any number
    recompute_after: int | None = None  # LongRoPE's threshold


def kind_of(task: Task) -> str:
    return _KINDS[task][0]


def verbs_of(task: Task) -> list[str]:
    return _KINDS[task][1]


def wrong_verb(task: Task, verb: str) -> UsageError:
    """The answer to a command or a method that is for another kind of bundle."""
    kind, verbs = _KINDS[task]
    commands, methods = (" or ".join(form.format(right) for right in verbs) for form in ("`etkit {}`", "`model.{}()`"))
    lack = " with no audio encoder" if (task, verb) == (GENERATION, "transcribe") else ""
    return UsageError(f"This bundle is {kind}{lack}, and can't {verb}.", f"Use {commands}; in Python, {methods}.")
