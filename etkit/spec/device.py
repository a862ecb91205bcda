"""What an app needs to know, with the stock runners."""

from typing import NotRequired

from pydantic import BaseModel
from typing_extensions import TypedDict

from etkit.spec.files import FileName


class Tokenizer(BaseModel):
    """What the stock runners' C++ tokenizer makes of this bundle."""

    file: FileName | None  # the one to load in an app; None if there is none that gives the right ids
    notes: list[str] = []
    normalize: str | None = None  # the Unicode form that an app has to put its text in


class DateForms(TypedDict):
    strftime: str
    pattern: str  # as Kotlin's and Swift's formatters take it


class PromptPieces(TypedDict):
    turns: dict[str, dict[str, str]]  # for each form of turn, its fixed pieces in order
    special_tokens: list[str]  # those among the pieces
    history_is_rewritten: bool
    dates: dict[str, DateForms]  # by the marker in the pieces that stands for the date
    # An embedder's, by form: the last tokens, which a cut has to keep; and the first, which are not pooled.
    closing_tokens: NotRequired[dict[str, int]]
    unpooled_tokens: NotRequired[dict[str, int]]


class Device(BaseModel):
    executorch: str
    operators: list[str]
    libraries: list[str]
    memory: dict[str, int]  # bytes, by part
    tokenizer: Tokenizer
    prompt: PromptPieces
