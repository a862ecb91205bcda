"""Where a checkpoint's files are: a folder, or a download of only the files that transformers reads."""

import fnmatch
import json
import os
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import (
    HfApi,
    ModelCard,
    constants,
    errors,
    hf_hub_download,
    snapshot_download,
    try_to_load_from_cache,
)

from etkit.errors import EtkitError, UsageError, first_line
from etkit.progress import stage

_SMALL_FILES = ["*.json", "*.txt", "*.jinja", "*.model", "*.tiktoken", "README.md"]
# The first pattern that a repository has files for. Mistral's `consolidated.safetensors` is in none: it is a copy.
_WEIGHT_FILES = ["model*.safetensors", "adapter_model.safetensors", "pytorch_model*.bin", "adapter_model.bin"]
_LOCAL_REMEDY = "To export from a local copy, pass --model FOLDER."


@dataclass(frozen=True)
class Source:
    folder: Path
    name: str  # the hub's name, or a folder's own: never a path
    revision: str | None = None  # the commit, for a checkpoint of the hub

    def licence(self) -> str | None:
        """What the model card says, if there is one that can be read."""
        try:
            return ModelCard.load(self.folder / "README.md").data.get("license")
        except (OSError, ValueError):
            return None

    def adapter_base(self) -> str | None:
        """For a PEFT adapter, the checkpoint that it adapts."""
        config = self.folder / "adapter_config.json"
        if not config.is_file() or (self.folder / "config.json").is_file():
            return None
        return json.loads(config.read_bytes())["base_model_name_or_path"]


def locate(model: str, revision: str | None = None, *, code: bool = False, weights: bool = True) -> Source:
    """The checkpoint `model`. Without `weights` only its small files are fetched, which is enough to refuse it."""
    folder = Path(model).expanduser()
    if folder.is_dir():
        if revision:
            raise UsageError(f"--revision is for the hub, and {model} is a folder.", "Leave it out.")
        return Source(folder, folder.resolve().name)
    if folder.exists() or not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", model, re.ASCII):
        raise UsageError(
            f"{model} is not a folder.", "--model takes a checkpoint's folder, or a hub name like ORG/NAME."
        )
    patterns = _SMALL_FILES + (["*.py"] if code else [])
    try:
        folder = _download(model, revision, patterns, weights)
    except Exception as error:  # the hub's client raises its HTTP library's errors as well as its own
        if isinstance(error, EtkitError):
            raise
        folder = _cached(model, revision, weights, error)
    return Source(folder, model, folder.name)


def _download(model: str, revision: str | None, patterns: list[str], weights: bool) -> Path:
    info = HfApi().model_info(model, revision=revision, files_metadata=True, timeout=30)
    sizes = {file.rfilename: file.size or 0 for file in info.siblings or [] if "/" not in file.rfilename}
    wanted = [name for pattern in patterns for name in fnmatch.filter(sizes, pattern)]
    folder = Path(snapshot_download(model, revision=revision, allow_patterns=wanted))
    large = next(filter(None, (fnmatch.filter(sizes, pattern) for pattern in _WEIGHT_FILES)), [])
    missing = {name: sizes[name] for name in large if weights and not (folder / name).exists()}
    if missing:
        require_space(folder, sum(missing.values()), "Free some, or set HF_HOME to another disk.")
        with stage(f"Downloading {sum(missing.values()) / 1e6:,.0f} MB", sum(missing.values())) as advance:
            for name, size in missing.items():
                hf_hub_download(model, name, revision=folder.name)
                advance(size)
    return folder


def _cached(model: str, revision: str | None, weights: bool, error: Exception) -> Path:
    for name in ("config.json", "adapter_config.json"):
        if isinstance(config := try_to_load_from_cache(model, name, revision=revision), str):
            folder = Path(config).parent
            if not weights or any(any(folder.glob(pattern)) for pattern in _WEIGHT_FILES):
                return folder
    raise EtkitError(f"Can't download {model}: {_reason(error, revision)}.", _remedy(error)) from error


def _reason(error: Exception, revision: str | None) -> str:
    if isinstance(error, errors.GatedRepoError):
        return "it is gated"
    if isinstance(error, errors.RevisionNotFoundError):
        return f"it has no revision '{revision}'"
    if isinstance(error, errors.HfHubHTTPError):
        status = error.response.status_code
        return f"the hub answers {status}" + (
            ", so it is misspelt, private or withheld" if status in (401, 403, 404) else ""
        )
    if constants.HF_HUB_OFFLINE:
        return "HF_HUB_OFFLINE is set, and it is not in the cache"
    return f"the hub can't be reached ({first_line(error)})"


def _remedy(error: Exception) -> str:
    if isinstance(error, errors.GatedRepoError):
        return f"Accept its terms on its page and run `hf auth login`. {_LOCAL_REMEDY}"
    return f"Check the name, `hf auth login` and the connection. {_LOCAL_REMEDY}"


def require_space(folder: Path, size: int, remedy: str) -> None:
    existing = next(path for path in (folder.absolute(), *folder.absolute().parents) if path.exists())
    free = shutil.disk_usage(existing).free
    if size > free:
        raise EtkitError(
            f"This needs {size / 1e9:.2f} GB on the disk of {os.fspath(existing)}, and {free / 1e9:.2f} GB is free.",
            remedy,
        )
