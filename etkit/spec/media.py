"""The kinds of input that a bundle takes beside text. Each has an encoder, which takes one unit a call."""

from typing import Literal

from pydantic import BaseModel, PositiveInt
from typing_extensions import TypedDict

from etkit.spec.files import FileName

Modality = Literal["image", "audio"]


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


Preparation = Stretch | Crop | Tiling


class Medium(BaseModel):
    modality: Modality
    input_name: str  # in the processor's output
    placeholder_id: int
    unit_shape: tuple[int, ...]  # the encoder's input: one tile or chunk
    tokens_per_unit: PositiveInt
    variable_axis: int | None = None  # units may be shorter along this axis, and then give fewer tokens
    bidirectional: bool = False  # a unit's tokens see each other, so one call has to take them all
    audio: Audio | None = None
    preparation: Preparation | None = None
    preprocessor: FileName | None = None  # turns an app's raw data into the encoder's input

    @property
    def method(self) -> str:
        return "vision_encoder" if self.modality == "image" else "audio_encoder"

    @property
    def before_one_unit(self) -> str:
        """The text that an app's preparation puts before a picture's last tile."""
        rule = self.preparation
        return rule["before_thumbnail"] if rule and rule["rule"] == "tile" else ""
