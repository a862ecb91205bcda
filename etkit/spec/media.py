"""The kinds of input that a bundle takes beside text. Each has an encoder, which takes one unit a call."""

from collections.abc import Iterable
from typing import Literal, NotRequired

from pydantic import BaseModel, PositiveInt
from typing_extensions import TypedDict

from etkit.spec.files import FileName

Modality = Literal["image", "audio"]  # of an encoder
Kind = Literal["image", "audio", "video"]  # of what a user attaches


class Audio(BaseModel):
    sample_rate: PositiveInt
    unit_seconds: PositiveInt
    max_seconds: int = 0  # of one clip


# The rules by which an app makes tiles of a picture. `resample` names one of Pillow's filters.


class Stretch(TypedDict):
    rule: Literal["stretch"]
    resample: str


class Crop(TypedDict):
    rule: Literal["crop"]
    resample: str
    shortest_edge: int


class Tiling(TypedDict):
    rule: Literal["tile"]
    resample: str
    longest_edge: int
    split: bool  # without it, there is only the thumbnail
    before_tile: str
    after_row: str
    after_tiles: str
    before_thumbnail: str


class Grid(TypedDict):
    """A picture of more than `above_pixels` first gives the grid of square tiles that is nearest to its shape."""

    above_pixels: int
    side: int
    least: int
    most: int
    before_tile: str
    before_thumbnail: str | None  # None if the whole picture doesn't follow


class Fit(TypedDict):
    """A picture keeps its size, in whole cells, unless its area is out of range."""

    rule: Literal["fit"]
    resample: str
    min_pixels: int
    max_pixels: int
    low_pixels: int  # in place of `max_pixels`, for low detail
    max_ratio: int  # of the sides: a narrower picture is first widened to it
    tiles: NotRequired[Grid]


class Fill(TypedDict):
    """A picture is scaled up or down to an area, in whole cells."""

    rule: Literal["fill"]
    resample: str
    max_pixels: int
    low_pixels: int


Preparation = Stretch | Crop | Tiling | Fit | Fill


class Sampling(TypedDict):
    """Which frames are taken: `per_second` of them, but from `least` to `most`, spread by `rule`."""

    rule: Literal["floor", "round", "steps"]
    per_second: float | None  # None for always `most`
    least: int
    most: int


class VideoText(TypedDict):
    """What stands around a video's units. docs/media.md has the markers in it."""

    before: str
    before_unit: str
    after_unit: str
    between_units: str
    after: str
    counts: NotRequired[list[str]]  # in words, from one


class Video(BaseModel):
    """Frames go through the vision encoder."""

    input_name: str
    placeholder_id: int
    frames_per_unit: PositiveInt = 1
    max_seconds: int = 600
    sampling: Sampling
    preparation: Preparation  # of a frame. A `fit` rule's range is that of all frames together.
    max_frame_pixels: int | None = None  # for a `fit` rule
    text: VideoText


class Medium(BaseModel):
    modality: Modality
    input_name: str  # in the processor's output
    placeholder_id: int
    unit_shape: tuple[int, ...]  # the encoder's input: one tile or chunk
    tokens_per_unit: PositiveInt
    variable_axis: int | None = None  # units may be shorter along this axis, and then give fewer tokens
    bidirectional: bool = False  # a unit's tokens see each other, so one call has to take them all
    cell: PositiveInt | None = None  # for pictures of any shape: the side of one token's square. See docs/media.md.
    audio: Audio | None = None
    video: Video | None = None
    preparation: Preparation | None = None
    preprocessor: FileName | None = None  # turns an app's raw data into the encoder's input

    @property
    def method(self) -> str:
        return "vision_encoder" if self.modality == "image" else "audio_encoder"

    @property
    def kinds(self) -> list[Kind]:
        return [self.modality, "video"] if self.video else [self.modality]

    @property
    def placeholders(self) -> dict[str, int]:
        """The id whose places each of the processor's outputs fills."""
        return {source.input_name: source.placeholder_id for source in (self, self.video) if source}

    def video_tokens(self, frames: int, height: int, width: int) -> int:
        assert self.video is not None
        units = -(-frames // self.video.frames_per_unit)
        return units * (height * width // self.cell**2 if self.cell else self.tokens_per_unit)

    @property
    def before_one_unit(self) -> str:
        """The text that an app's preparation puts before a picture's last tile."""
        rule = self.preparation
        return rule["before_thumbnail"] if rule and rule["rule"] == "tile" else ""


def placeholder_ids(media: Iterable[Medium]) -> set[int]:
    return {token for medium in media for token in medium.placeholders.values()}
