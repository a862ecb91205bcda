"""An embedder as its owner ran it: loaded by sentence-transformers, in float32."""

import copy
import json
import tempfile
from pathlib import Path
from typing import Any

import torch

from etkit.checkpoint.parts import Parts
from etkit.errors import SAVE_AGAIN, EtkitError, first_line


def load_embedder(parts: Parts) -> Any:
    from sentence_transformers import SentenceTransformer

    assert parts.sentences is not None
    options = {"device": "cpu", "trust_remote_code": parts.trust_remote_code, "local_files_only": True}
    try:
        with tempfile.TemporaryDirectory() as scratch:
            folder = _on_its_base(parts, Path(scratch)) if parts.base else parts.sentences.root.folder
            return SentenceTransformer(str(folder), model_kwargs={"dtype": torch.float32}, **options).float().eval()
    except Exception as error:  # the libraries raise whatever a bad file leads to
        cause = f"sentence-transformers can't load {parts.named.name}: {first_line(error)}."
        raise EtkitError(cause, SAVE_AGAIN) from error


def copy_of_embedder(model: Any) -> Any:
    """The caller's own keeps its type, its device and its mode."""
    return copy.deepcopy(model).to("cpu", torch.float32).eval()


def _on_its_base(parts: Parts, scratch: Path) -> Path:
    """The adapter's folder, with a config that names the base that was chosen."""
    for file in parts.named.folder.iterdir():
        if file.name == "adapter_config.json":
            fields = json.loads(file.read_bytes()) | {"base_model_name_or_path": str(parts.whole.folder.resolve())}
            (scratch / file.name).write_text(json.dumps(fields))
        else:
            (scratch / file.name).symlink_to(file.resolve())
    return scratch
