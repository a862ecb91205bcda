"""A bundle's methods as functions of tensors, whichever backend wrote them."""

import contextlib
import importlib.metadata
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from packaging.version import Version
from torch import Tensor

from etkit.bundle.manifest import Manifest
from etkit.errors import BundleError
from etkit.pte.native import load_program
from etkit.quiet import muted, quiet

Function = Callable[..., Tensor]

_lock = threading.Lock()
_usual_threads: list[int] = []  # an entry for each generation under way


class Programs(dict[str, Function]):
    """Methods by name. Each is loaded when it is first asked for, so a text prompt costs no encoder."""

    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self._folder, self._manifest = folder, manifest
        self._files: dict[str, Any] = {}
        installed = importlib.metadata.version("executorch")
        if manifest.device and Version(installed).release < Version(manifest.device.executorch).release:
            raise BundleError(
                f"{folder} needs ExecuTorch {manifest.device.executorch}, and {installed} is installed.",
                "Upgrade etkit.",
            )

    def __missing__(self, name: str) -> Function:
        file = self._manifest.methods[name]
        if self._manifest.backend == "pt2":
            with quiet():
                self[name] = _exported_function(torch.export.load(self._folder / file))
        else:
            self._files[file] = self._files.get(file) or load_program(self._folder / file)
            with muted(2):
                method = self._files[file].load_method(name)
            self[name] = lambda *inputs: method.call([tensor.contiguous() for tensor in inputs])[0]
        return self[name]

    def unload(self) -> None:
        self.clear()
        self._files.clear()

    @contextlib.contextmanager
    def threads(self) -> Iterator[None]:
        """Leave the cores to ExecuTorch: torch's threads spin after each operation, and would fight its pool."""
        if self._manifest.backend == "pt2":
            yield
            return
        with _lock:
            # A thread that starts while another generates would take the 1 for the program's own choice.
            usual = _usual_threads[0] if _usual_threads else torch.get_num_threads()
            _usual_threads.append(usual)
            torch.set_num_threads(1)
        try:
            yield
        finally:
            with _lock:
                torch.set_num_threads(_usual_threads.pop())


def _exported_function(program: Any) -> Function:
    """A stateless program takes its states after its inputs, and returns them after its result."""
    module = program.module()
    placeholders = [node for node in program.graph.nodes if node.name in program.graph_signature.user_inputs]
    states = [
        torch.zeros(n.meta["val"].shape, dtype=n.meta["val"].dtype) for n in placeholders if n.name.startswith("states")
    ]

    def call(*inputs: Tensor) -> Tensor:
        with torch.no_grad():
            result = module(*inputs, *states)
        if states:
            result, *states[:] = result
        return result

    return call
