"""Where a checkpoint's files are: a folder, or a download of only the files that transformers reads."""

import errno
import fnmatch
import json
import os
import re
import shutil
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from huggingface_hub import (
    HfApi,
    ModelCard,
    constants,
    errors,
    hf_hub_download,
    snapshot_download,
    try_to_load_from_cache,
)
from yaml import YAMLError

from etkit.errors import SAVE_AGAIN, EtkitError, UsageError, first_line
from etkit.progress import stage
from etkit.spec.files import LICENCE_FILES
from etkit.templating import megabytes

_SMALL_FILES = ["*.json", "*.txt", "*.jinja", "*.model", "*.tiktoken", "README.md", *LICENCE_FILES]
# Of each list, the first pattern that has files. Mistral's `consolidated.safetensors` is in none: it is a copy.
WEIGHT_FILES = ["model*.safetensors", "pytorch_model*.bin"]
ADAPTER_FILES = ["adapter_model.safetensors", "adapter_model.bin"]
MODULES_FILE = "modules.json"  # it marks an embedder, and lists the folders of its parts
# What compiled, data-parallel and checkpointed training put into a tensor's name.
WRAPPERS = re.compile(r"^(module\.|_orig_mod\.)+|\b(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
_VOCABULARY_FILES = ["tokenizer.*", "tekken.json", "vocab.*", "*.model"]
_LOCAL_REMEDY = "To export from a local copy, pass --model FOLDER."
_ANOTHER_CACHE = "Free some space, or set HF_HOME to another folder."
_CACHE_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS)
_LFS_POINTER = b"version https://git-lfs"


@dataclass
class Licence:
    card: dict[str, str] = field(default_factory=dict)  # a model card's `license`, `license_name` and `license_link`
    files: dict[str, Path] = field(default_factory=dict)  # by their names in a bundle

    def on_top_of(self, base: "Licence") -> "Licence":
        """An adapter's own, with its base's files too."""
        others = {name: file for name, file in base.files.items() if self.files.get(name) != file}
        apart = {f"{name}.base" if name in self.files else name: file for name, file in others.items()}
        return Licence(self.card or base.card, self.files | apart)


@dataclass(frozen=True)
class Source:
    folder: Path
    name: str  # the hub's name, or a folder's own: never a path
    revision: str | None = None  # the commit, for a checkpoint of the hub

    def licence(self) -> Licence:
        files = {file.name: file for pattern in LICENCE_FILES for file in self.files([pattern]) if self._owns(file)}
        try:
            card = ModelCard.load(self.folder / "README.md").data.to_dict()
        except (OSError, ValueError, YAMLError):
            return Licence({}, files)
        stated = {key: card[key] for key in ("license", "license_name", "license_link") if card.get(key)}
        several = {key: ", ".join(map(str, value)) for key, value in stated.items() if isinstance(value, list)}
        return Licence({key: str(value) for key, value in stated.items()} | several, files)

    def _owns(self, file: Path) -> bool:
        """A bundle gets published, so no link is followed out of the checkpoint, or out of its part of a cache."""
        folder = self.folder.resolve()
        home = folder.parent.parent if folder.parent.name == "snapshots" else folder
        return file.is_file() and (self.revision is not None or file.resolve().is_relative_to(home))

    def files(self, patterns: Iterable[str]) -> list[Path]:
        """The files of the first pattern that has any."""
        names = [file.name for file in self.folder.iterdir()]
        return [self.folder / name for name in _first_match(names, patterns)]

    def has_tokenizer(self) -> bool:
        return bool(self.files(_VOCABULARY_FILES))

    def is_adapter(self) -> bool:
        return (self.folder / "adapter_config.json").is_file()

    def is_embedder(self) -> bool:
        return (self.folder / MODULES_FILE).is_file()

    def read_json(self, name: str) -> dict[str, Any]:
        try:
            fields = json.loads((self.folder / name).read_bytes())
        except ValueError as error:
            raise EtkitError(f"{name} of {self.name} is damaged: {first_line(error)}.", SAVE_AGAIN) from error
        if not isinstance(fields, dict):
            raise EtkitError(f"{name} of {self.name} is damaged: it is not a JSON object.", SAVE_AGAIN)
        return fields

    def shards(self) -> list[Path]:
        """The files that hold the whole model's weights, whether they are there or not."""
        for single in ("model.safetensors", "pytorch_model.bin"):
            if (self.folder / single).is_file():
                return [self.folder / single]
            if (self.folder / f"{single}.index.json").is_file():
                names = self.read_json(f"{single}.index.json").get("weight_map", {}).values()
                return [self.folder / name for name in sorted(set(names))]
        return []


def _first_match(names: Collection[str], patterns: Iterable[str]) -> list[str]:
    for pattern in patterns:
        if found := fnmatch.filter(names, pattern):
            return sorted(found)
    return []


def is_hub_name(name: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name, re.ASCII)) and not Path(name).exists()


def locate(model: str, revision: str | None = None, *, code: bool = False, weights: bool = True) -> Source:
    """The checkpoint `model`. Without `weights` only its small files are fetched, which is enough to refuse it."""
    folder = Path(model).expanduser()
    if folder.is_dir():
        if revision:
            raise UsageError(f"--revision is for the hub, and {model} is a folder.", "Leave it out.")
        source = Source(folder, folder.resolve().name)
        _refuse_lfs_pointers(source)
        return source
    if not is_hub_name(model):
        raise UsageError(f"{model} is not a folder.", "Give a checkpoint's folder, or a hub name like ORG/NAME.")
    patterns = _SMALL_FILES + (["*.py"] if code else [])
    try:
        folder = _download(model, revision, patterns, weights)
    except Exception as error:  # the hub's client raises its HTTP library's errors as well as its own
        if isinstance(error, EtkitError):
            raise
        return _cached(model, revision, weights, error)
    return Source(folder, model, folder.name)


def _refuse_lfs_pointers(source: Source) -> None:
    """A clone made without Git LFS has a few lines of text in place of each large file."""
    small = [file for pattern in _SMALL_FILES for file in source.files([pattern])]
    if source.files(["tokenizer.json"]):  # transformers then reads no SentencePiece model
        small = [file for file in small if file.suffix != ".model"]
    for file in filter(Path.is_file, [*source.files(WEIGHT_FILES), *source.files(ADAPTER_FILES), *small]):
        with file.open("rb") as opened:
            if opened.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise EtkitError(
                    f"{file} is a Git LFS pointer, and not the file itself.", "Run `git lfs pull` in that folder."
                )


def _download(model: str, revision: str | None, patterns: list[str], weights: bool) -> Path:
    info = HfApi().model_info(model, revision=revision, files_metadata=True, timeout=30)
    sizes = {file.rfilename: file.size or 0 for file in info.siblings or []}
    places = _wanted_folders(sizes)
    wanted = [
        place + name for place, names in places.items() for glob in patterns for name in fnmatch.filter(names, glob)
    ]
    folder = Path(snapshot_download(model, revision=revision, allow_patterns=wanted))
    large = []
    for place, names in places.items() if weights else ():
        large += [place + name for name in (*_first_match(names, WEIGHT_FILES), *_first_match(names, ADAPTER_FILES))]
    missing = {name: sizes[name] for name in large if not (folder / name).exists()}
    if missing:
        total = sum(missing.values())
        require_space(folder, total, _ANOTHER_CACHE)
        # Some mirrors don't tell their files' sizes.
        with stage(f"Downloading {megabytes(total) if total >= 1e5 else 'the weights'}", total or None) as advance:
            for name, size in missing.items():
                hf_hub_download(model, name, revision=folder.name)
                advance(size)
    return folder


def _wanted_folders(files: Collection[str]) -> dict[str, list[str]]:
    """The top one, and an embedder's numbered ones, each with its files."""
    places: dict[str, list[str]] = {}
    for file in files:
        folder, slash, name = file.rpartition("/")
        if not folder or (MODULES_FILE in files and re.fullmatch(r"\d+_\w+", folder)):
            places.setdefault(folder + slash, []).append(name)
    return places


def _cached(model: str, revision: str | None, weights: bool, error: Exception) -> Source:
    """What an earlier download left, after the hub has failed with `error`."""
    if isinstance(error, OSError) and error.errno in _CACHE_ERRORS:
        raise EtkitError(f"Can't store {model} in the hub's cache: {error.strerror}.", _ANOTHER_CACHE) from error
    found = [try_to_load_from_cache(model, name, revision=revision) for name in ("config.json", "adapter_config.json")]
    configs = [Path(file) for file in found if isinstance(file, str)]
    if not configs:
        raise EtkitError(f"Can't download {model}: {_reason(error, revision)}.", _remedy(error)) from error
    source = Source(configs[0].parent, model, configs[0].parent.name)
    if weights and (lacking := _lacking(source)):
        cause = f"The cache has only part of {model}, without {lacking}, and {_reason(error, revision)}."
        raise EtkitError(cause, _remedy(error)) from error
    return source


def _lacking(source: Source) -> str | None:
    if source.is_adapter():
        return None if source.files(ADAPTER_FILES) else "its weights"
    if not source.shards():
        return "its weights"
    for shard in source.shards():
        if not shard.exists():
            return shard.name
    return None if source.has_tokenizer() else "its tokenizer"


def _reason(error: Exception, revision: str | None) -> str:
    if isinstance(error, errors.GatedRepoError):
        return "it is gated"
    if isinstance(error, errors.RevisionNotFoundError):
        return f"it has no revision '{revision}'"
    if isinstance(error, errors.HfHubHTTPError):
        status = error.response.status_code
        meaning = ", so it is misspelt, private or withheld" if status in (401, 403, 404) else ""
        return f"the hub answers {status}{meaning}"
    if constants.HF_HUB_OFFLINE:
        return "HF_HUB_OFFLINE is set"
    return f"the hub can't be reached ({first_line(error)})"


def _remedy(error: Exception) -> str:
    if isinstance(error, errors.GatedRepoError):
        return f"Accept its terms on its page and run `hf auth login`. {_LOCAL_REMEDY}"
    if constants.HF_HUB_OFFLINE:
        return f"Unset it, and run this once with a connection. {_LOCAL_REMEDY}"
    return f"Check the name, `hf auth login` and the connection. {_LOCAL_REMEDY}"


def require_space(folder: Path, size: int, remedy: str) -> None:
    existing = next(path for path in (folder.absolute(), *folder.absolute().parents) if path.exists())
    free = shutil.disk_usage(existing).free
    if size > free:
        raise EtkitError(
            f"This needs {size / 1e9:.2f} GB on the disk of {os.fspath(existing)}, and {free / 1e9:.2f} GB is free.",
            remedy,
        )
