"""What every kind of loaded bundle has."""

import contextlib
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import transformers

from etkit.errors import BundleError, UsageError
from etkit.quiet import quiet
from etkit.runtime.programs import open_programs
from etkit.spec.manifest import open_bundle
from etkit.spec.tasks import wrong_verb

_VERBS = ("generate", "chat", "transcribe", "embed")


class Loaded:
    """Its methods keep state between calls, so calls from threads take turns."""

    def __init__(self, folder: Path) -> None:
        self.manifest = open_bundle(folder)
        self.programs = open_programs(folder, self.manifest)
        with quiet():
            self.processor = _load_processor(folder, self.manifest.processor_class)
        is_tokenizer = "ProcessorMixin" not in _bases(type(self.processor))
        self.tokenizer = self.processor if is_tokenizer else self.processor.tokenizer
        self.lock, self._is_running = threading.RLock(), False

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            """Another kind of bundle's verb names this one's."""
            if name not in _VERBS:
                raise AttributeError(f"'{type(self).__name__}' object has no attribute '{name}'")

            def refuse(*args: Any, **kwargs: Any) -> None:
                raise wrong_verb(self.manifest.task, name)

            return refuse

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Another thread waits here. A call from within this one, such as from `on_text`, never could go on."""
        with self.lock:
            if self._is_running:
                raise UsageError(
                    "This model is in the middle of a reply, and has only one cache.",
                    "Make the call once that reply has ended, or load the bundle a second time.",
                )
            self._is_running = True
            try:
                with self.programs.threads(), torch.no_grad():
                    yield
            finally:
                self._is_running = False


def _bases(kind: Any) -> set[str]:
    return {base.__name__ for base in kind.__mro__} if isinstance(kind, type) else set()


def _load_processor(folder: Path, class_name: str) -> Any:
    """By the name of one of transformers' own classes, so that no file of the bundle can name code to run."""
    loader: Any = getattr(transformers, class_name, None)
    if not _bases(loader) & {"PreTrainedTokenizerBase", "ProcessorMixin"}:
        raise BundleError(
            f"{folder} needs the class {class_name}, which this transformers doesn't have.", "Upgrade etkit."
        )
    return loader.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
