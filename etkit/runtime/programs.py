"""A bundle's methods as functions of tensors, whichever backend wrote them."""

import contextlib
import importlib.metadata
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from packaging.version import Version
from torch import Tensor

from etkit.errors import BundleError
from etkit.inputs.stitching import Method
from etkit.pte.native import load_method, load_program
from etkit.quiet import quiet
from etkit.spec.manifest import Manifest

_lock = threading.Lock()
_usual_threads: list[int] = []  # an entry for each generation under way


class Programs(dict[str, Method]):
    """Methods by name. Each is loaded when it is first asked for, so a text prompt costs no encoder."""

    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self._paths = {name: folder / file for name, file in manifest.methods.items()}
        self._files: dict[Path, Any] = {}

    def unload(self) -> None:
        self.clear()
        self._files.clear()

    @contextlib.contextmanager
    def threads(self) -> Iterator[None]:
        """The methods run best inside."""
        yield


def open_programs(folder: Path, manifest: Manifest) -> Programs:
    return {"xnnpack": _PtePrograms, "pt2": _ExportedPrograms}[manifest.backend](folder, manifest)


class _PtePrograms(Programs):
    def __init__(self, folder: Path, manifest: Manifest) -> None:
        super().__init__(folder, manifest)
        installed = importlib.metadata.version("executorch")
        if manifest.device and Version(installed).release < Version(manifest.device.executorch).release:
            raise BundleError(
                f"{folder} needs ExecuTorch {manifest.device.executorch}, and {installed} is installed.",
                "Upgrade etkit.",
            )

    def __missing__(self, name: str) -> Method:
        path = self._paths[name]
        if path not in self._files:
            self._files[path] = load_program(path)
        method = load_method(self._files[path], name)
        self[name] = lambda *inputs: method.call([tensor.contiguous() for tensor in inputs])[0]
        return self[name]

    @contextlib.contextmanager
    def threads(self) -> Iterator[None]:
        """Leave the cores to ExecuTorch: torch's threads spin after each operation, and would fight its pool."""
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


class _ExportedPrograms(Programs):
    def __missing__(self, name: str) -> Method:
        """A stateless program takes its states after its inputs, and returns them after its result."""
        with quiet():
            program = torch.export.load(self._paths[name])
            module = program.module()
        inputs = [node for node in program.graph.nodes if node.name in program.graph_signature.user_inputs]
        examples = [node.meta["val"] for node in inputs if node.name.startswith("states")]
        states = [torch.zeros(example.shape, dtype=example.dtype) for example in examples]

        def call(*inputs: Tensor) -> Tensor:
            with torch.no_grad():
                result = module(*inputs, *states)
            if states:
                result, *states[:] = result
            return result

        self[name] = call
        return call
