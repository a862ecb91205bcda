"""etkit.json: all that a runner or an app has to know about a bundle."""

import hashlib
import json
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, PositiveInt, ValidationError

from etkit.errors import BundleError

FORMAT_VERSION = 1
FILE_NAME, README = "etkit.json", "README.md"
_AGAIN = "Copy or export the bundle again."


def _inside(name: str) -> str:
    path = PurePosixPath(name)
    if not path.parts or path.is_absolute() or ".." in path.parts or "\\" in name or ":" in name:
        raise ValueError("it points outside the bundle")
    return name


FileName = Annotated[str, AfterValidator(_inside)]


class Source(BaseModel):
    model: str
    revision: str | None  # None for a folder or a model in memory, whose `model` is only a name
    model_type: str
    licence: str | None
    base: str | None = None  # for an adapter, the model that it was merged into
    base_revision: str | None = None


class Limits(BaseModel):
    context: PositiveInt
    stock_context: PositiveInt  # less than `context` only with LongRoPE
    max_input_length: PositiveInt  # tokens or embeddings in one call
    ring_slots: int | None  # of the sliding-window layers' cache
    max_rewind: int | None  # how many positions the cache can go back; None is any number
    recompute_after: int | None  # LongRoPE's threshold


class Audio(BaseModel):
    sample_rate: PositiveInt
    unit_seconds: PositiveInt
    max_seconds: int = 0  # of one clip


class Patches(BaseModel):
    """How a processor that hands out rows of patches has laid them out."""

    size: PositiveInt
    merge: PositiveInt
    frames: PositiveInt


class Media(BaseModel):
    modality: Literal["image", "audio"]
    input_name: str  # in the processor's output
    placeholder_id: int
    unit_shape: tuple[int, ...]  # the encoder's input: one tile or chunk
    tokens_per_unit: PositiveInt
    variable_axis: int | None = None  # units may be shorter along this axis, and then give fewer tokens
    bidirectional: bool = False  # a unit's tokens see each other, so one call has to take them all
    placeholder_text: str | None = None  # for chat templates that take text only: what stands for a unit in it
    audio: Audio | None = None
    patches: Patches | None = None
    preparation: dict[str, Any] = {}  # how an app makes units
    single_unit_options: dict[str, Any] = {}  # processor options that turn a picture into one unit

    @property
    def method(self) -> str:
        return "vision_encoder" if self.modality == "image" else "audio_encoder"


class Tokenizer(BaseModel):
    """What the stock runners' C++ tokenizer makes of this bundle."""

    file: FileName | None  # the one to load in an app; None if there is none that gives the right ids
    notes: list[str] = []
    normalize: str | None = None  # the Unicode form that an app has to put its text in


class Device(BaseModel):
    """What an app needs, with the stock runners."""

    executorch: str
    operators: list[str]
    libraries: list[str]
    memory: dict[str, int]  # bytes, by part
    tokenizer: Tokenizer
    prompt: dict[str, Any]


class Entry(BaseModel):
    size: int
    sha256: str

    @classmethod
    def of(cls, path: Path) -> "Entry":
        with path.open("rb") as file:
            return cls(size=path.stat().st_size, sha256=hashlib.file_digest(file, "sha256").hexdigest())


class Manifest(BaseModel):
    format_version: int = FORMAT_VERSION
    source: Source
    recipe: dict[str, Any]
    versions: dict[str, str]
    backend: Literal["xnnpack", "pt2"]
    methods: dict[str, FileName]
    preprocessor: FileName | None = None
    processor_class: str
    vocab_size: PositiveInt
    stop_tokens: dict[int, str]
    stop_texts: list[str] = []  # for a template that ends a turn in plain words
    limits: Limits
    media: Media | None = None
    weights: dict[str, int] = {}  # bytes, by scheme
    refitted: dict[str, str] = {}  # layers that didn't get the scheme asked for
    device: Device | None = None
    fidelity: dict[str, Any] | None = None
    files: dict[FileName, Entry] = {}

    @property
    def decoder_method(self) -> str:
        return "text_decoder" if self.media else "forward"

    @property
    def precision(self) -> str:
        """The coarsest type among the weights, which a rule may have chosen."""
        for name in ("int4", "int8"):
            if any(scheme.startswith(name) for scheme in self.weights):
                return name
        return self.recipe["dtype"] if self.recipe["quantize"] == "none" else self.recipe["quantize"]

    def write(self, folder: Path) -> None:
        """Write the manifest, with a checksum of its own so that no limit in it can change unnoticed."""
        fields = self.model_dump(mode="json")
        text = json.dumps(fields | {"checksum": _checksum(fields)}, indent=2, ensure_ascii=False)
        (folder / FILE_NAME).write_text(text + "\n", encoding="utf-8")

    def changed_files(self, folder: Path) -> dict[str, str]:
        """How each file differs from what was exported."""
        changes = {}
        for name, entry in self.files.items():
            if not (folder / name).is_file():
                changes[name] = "missing"
            elif (folder / name).stat().st_size < entry.size:
                changes[name] = "truncated"
            elif Entry.of(folder / name) != entry:
                changes[name] = "altered"
        return changes


def _checksum(fields: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()


def read_manifest(folder: Path) -> Manifest:
    path = folder / FILE_NAME
    if not path.is_file():
        cause = f"{folder} has no {FILE_NAME}." if folder.is_dir() else f"{folder} is not a folder."
        raise BundleError(cause, "Give the folder that `etkit export` wrote.")
    try:
        fields = json.loads(path.read_bytes())
        if fields["format_version"] > FORMAT_VERSION:
            raise BundleError(
                f"{folder} has format version {fields['format_version']}, and this etkit reads up to {FORMAT_VERSION}.",
                "Upgrade etkit.",
            )
        checksum = fields.pop("checksum")
        manifest = Manifest.model_validate(fields)
    except ValidationError as error:
        problem = error.errors()[0]
        raise BundleError(f"{path} is damaged at '{problem['loc'][0]}': {problem['msg']}.", _AGAIN) from error
    except (ValueError, KeyError, TypeError) as error:
        raise BundleError(f"{path} is damaged.", _AGAIN) from error
    if checksum != _checksum(fields) or not set(manifest.methods.values()) <= set(manifest.files):
        raise BundleError(f"{path} is altered.", _AGAIN)
    return manifest


def open_bundle(folder: Path) -> Manifest:
    """The manifest of a bundle whose every file is as it was exported. The runtime aborts on a damaged one."""
    manifest = read_manifest(folder)
    for name, change in manifest.changed_files(folder).items():
        if name != README:  # it is for people, who may edit or remove it
            raise BundleError(f"{folder / name} is {change}.", _AGAIN)
    return manifest
