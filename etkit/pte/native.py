"""ExecuTorch's runtime, with the kernels that stock apps link."""

import functools
from pathlib import Path
from typing import Any

import torch

from etkit.pte.schema import installed
from etkit.quiet import muted


@functools.cache
def runtime() -> Any:
    # The binding itself, and the kernels' libraries by path: their Python wrappers import the whole exporter.
    from executorch.extension.pybindings import _C

    torch.ops.load_library(installed("extension/llm/custom_ops/*custom_ops_aot_lib.*"))
    with muted(2):  # the thread pool reports on the processor as it starts
        _C._threadpool_get_thread_count()
    return _C


def load_program(path: Path, profiled: bool = False) -> Any:
    with muted(2):
        return runtime()._load_program(str(path), enable_etdump=profiled)


def load_method(program: Any, name: str) -> Any:
    with muted(2):
        return program.load_method(name)
