"""`etkit.load`."""

import os
from pathlib import Path
from typing import Any

from etkit.errors import require_type
from etkit.quiet import quiet
from etkit.spec.manifest import read_manifest


def load(bundle: str | Path) -> Any:
    """Open a bundle's folder, as a `Model`, a `Recognizer` or an `Embedder`. Nothing is ever downloaded.

    A .pte bundle runs no code of its own. Loading a pt2 bundle can run pickled code: load only those that you trust.
    """
    require_type("bundle", bundle, str | os.PathLike, "the path of a bundle's folder")
    folder = Path(bundle).expanduser()
    manifest = read_manifest(folder)
    with quiet():  # each kind imports only what it needs of transformers
        if manifest.embedding:
            from etkit.runtime.embedder import Embedder

            return Embedder(folder)
        if manifest.speech:
            from etkit.runtime.recognizer import Recognizer

            return Recognizer(folder)
        from etkit.runtime.model import Model

        return Model(folder)
