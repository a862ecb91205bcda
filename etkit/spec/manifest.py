"""etkit.json: all that a runner or an app has to know about a bundle."""

import fnmatch
import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, get_args

from pydantic import BaseModel, JsonValue, PositiveInt, ValidationError

from etkit.errors import BundleError
from etkit.spec.device import Device
from etkit.spec.drafting import Drafting
from etkit.spec.embedding import Embedding
from etkit.spec.fidelity import Closeness, Fidelity
from etkit.spec.files import LICENCE_FILES, Entry, FileName
from etkit.spec.media import Medium
from etkit.spec.migration import FORMAT_VERSION, migrated
from etkit.spec.recipe import BackendName, Recipe
from etkit.spec.speech import DECODER, Speech
from etkit.spec.tasks import Limits, Task

FILE_NAME, README = "etkit.json", "README.md"
_AGAIN = "Copy or export the bundle again."


class Source(BaseModel):
    model: str
    revision: str | None  # None for a folder or a model in memory, whose `model` is only a name
    model_type: str
    licence: str | None
    licence_name: str | None = None  # these two where the model card's licence is "other"
    licence_link: str | None = None
    base: str | None = None  # for an adapter, the model that it was merged into
    base_revision: str | None = None


class Manifest(BaseModel):
    format_version: int = FORMAT_VERSION
    task: Task
    source: Source
    recipe: dict[str, JsonValue]  # as it was resolved; `choices` reads it
    versions: dict[str, str]
    backend: BackendName
    methods: dict[str, FileName]
    processor_class: str
    vocab_size: PositiveInt
    stop_tokens: dict[int, str]
    stop_texts: list[str] = []  # for a template that ends a turn in plain words
    limits: Limits
    drafting: Drafting = Drafting()
    media: list[Medium] = []
    speech: Speech | None = None  # these two by the task
    embedding: Embedding | None = None
    weights: dict[str, int] = {}  # bytes, by scheme
    refitted: dict[str, str] = {}  # layers that didn't get the scheme asked for
    device: Device | None = None
    fidelity: Fidelity | Closeness | None = None
    files: dict[FileName, Entry] = {}

    @property
    def decoder_method(self) -> str:
        return decoder_method(self.media, self.speech)

    @property
    def is_split(self) -> bool:
        """Whether an encoder is in another file than the decoder."""
        return any(self.methods[medium.method] != self.methods[self.decoder_method] for medium in self.media)

    @property
    def choices(self) -> Recipe:
        return Recipe.model_validate(self.recipe)

    @property
    def precision(self) -> str:
        """The coarsest type among the weights, which a rule may have chosen."""
        for name in ("int4", "int8"):
            if any(scheme.startswith(name) for scheme in self.weights):
                return name
        choices = self.choices
        return choices.dtype if choices.quantize == "none" else choices.quantize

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


def decoder_method(media: Sequence[Medium], speech: Speech | None = None) -> str:
    """The stock runners' names: a decoder that takes embeddings has another than one that takes ids."""
    if speech:
        return DECODER
    return "text_decoder" if media else "forward"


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
        current = migrated(fields)
        if current["task"] not in get_args(Task):
            raise BundleError(
                f"{folder} is for the task '{current['task']}', which this etkit lacks.", "Upgrade etkit."
            )
        manifest = Manifest.model_validate(current)
    except ValidationError as error:
        problem = error.errors()[0]
        raise BundleError(f"{path} is damaged at '{problem['loc'][0]}': {problem['msg']}.", _AGAIN) from error
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise BundleError(f"{path} is damaged.", _AGAIN) from error
    if checksum != _checksum(fields) or not set(manifest.methods.values()) <= set(manifest.files):
        raise BundleError(f"{path} is altered.", _AGAIN)
    return manifest


def open_bundle(folder: Path) -> Manifest:
    """The manifest of a bundle whose every file is as it was exported. The runtime aborts on a damaged one."""
    manifest = read_manifest(folder)
    for name, change in manifest.changed_files(folder).items():
        is_for_people = any(fnmatch.fnmatchcase(name, pattern) for pattern in (README, *LICENCE_FILES))
        if not is_for_people or name in manifest.methods.values():
            raise BundleError(f"{folder / name} is {change}.", _AGAIN)
    return manifest
