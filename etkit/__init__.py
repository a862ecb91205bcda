"""Export Hugging Face models to ExecuTorch, and run the result as transformers' generate() would."""

import importlib
from typing import TYPE_CHECKING, Any

from etkit.errors import BundleError, CheckError, EtkitError, UnsupportedError, UsageError

if TYPE_CHECKING:
    from etkit.exporter import export
    from etkit.runtime.loading import load
    from etkit.verification.verify import verify

__all__ = ["BundleError", "CheckError", "EtkitError", "UnsupportedError", "UsageError", "export", "load", "verify"]

_HOMES = {"export": "etkit.exporter", "load": "etkit.runtime.loading", "verify": "etkit.verification.verify"}


def __getattr__(name: str) -> Any:
    """Import torch and transformers only when they are needed: `etkit --help` has no time for them."""
    if name not in _HOMES:
        raise AttributeError(f"module 'etkit' has no attribute '{name}'")
    from etkit.quiet import quiet

    with quiet():
        return getattr(importlib.import_module(_HOMES[name]), name)
