"""What an app needs to know, with the stock runners."""

from typing import Literal, NotRequired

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


Turns = dict[str, dict[str, str]]  # for each form of turn, its fixed pieces in order


class Markers(TypedDict):
    open: str
    close: str


class Thinking(TypedDict):
    markers: Markers | None
    is_kept: bool  # in the prompts of later turns
    # Where the template has a switch: the forms that each choice has in place of the usual ones.
    on: NotRequired[Turns]
    off: NotRequired[Turns]


class Listing(TypedDict):
    """How the tools' schemas are written into a prompt."""

    notation: Literal["json", "python"]
    indent: int | None
    between: str | None  # None if they are written as one list
    before_system: bool


class Calls(TypedDict):
    open: list[str]  # any of these; with none, a call is a whole reply that starts with {"name"
    close: list[str]  # or the reply's end
    is_json: bool  # an object with `name` and `arguments` or `parameters`, or a list of those
    example: str | None


class Tools(TypedDict):
    listing: Listing
    calls: Calls
    escapes_results: bool  # each is written as the inside of a JSON string


class PromptPieces(TypedDict):
    turns: Turns
    special_tokens: list[str]  # those among the pieces
    history_is_rewritten: bool
    dates: dict[str, DateForms]  # by the marker in the pieces that stands for the date
    thinking: NotRequired[Thinking]
    tools: NotRequired[Tools]
    # An embedder's, by form: the last tokens, which a cut has to keep; and the first, which are not pooled.
    closing_tokens: NotRequired[dict[str, int]]
    unpooled_tokens: NotRequired[dict[str, int]]


class Picture(BaseModel):
    """A picture as React Native ExecuTorch passes it: one tile of `pixel * alpha + beta`, by channel."""

    start: str  # these two mark it in a message, for the template
    end: str
    alpha: list[float]
    beta: list[float]


class ReactNative(BaseModel):
    """What React Native ExecuTorch needs for a chat. See docs/react-native.md."""

    config: FileName  # its tokenizer config
    thinking: dict[str, FileName] = {}  # the one for "on" and for "off", where the template has a switch
    spelling: Literal["byte_level", "pieces"] | None  # how the vocabulary writes bytes; None for Tekken
    picture: Picture | None = None


class Device(BaseModel):
    executorch: str
    operators: list[str]
    libraries: list[str]
    memory: dict[str, int]  # bytes, by part
    tokenizer: Tokenizer
    prompt: PromptPieces
    react_native: ReactNative | None = None
