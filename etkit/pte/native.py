"""ExecuTorch's runtime, with the kernels that stock apps link."""

import ctypes
import functools
import os
from pathlib import Path
from typing import Any

import torch

from etkit.pte.schema import installed
from etkit.quiet import muted

_MAPPINGS = Path("/proc/self/maps")  # on Linux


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
        program = runtime()._load_program(str(path), enable_etdump=profiled)
    _unlock(path)
    return program


def _unlock(path: Path) -> None:
    """Leave a program's tables to the file, so that the packed head is all that the process holds of a tied one.

    The binding maps them, and locks them in memory where it may. It has no setting for that.
    """
    name = b" " + os.fsencode(os.path.realpath(path))
    for mapping in _MAPPINGS.read_bytes().splitlines() if _MAPPINGS.exists() else ():
        if mapping.endswith(name):
            start, stop = (int(address, 16) for address in mapping.split()[0].split(b"-"))
            ctypes.CDLL(None).munlock(ctypes.c_void_p(start), ctypes.c_size_t(stop - start))


def load_method(program: Any, name: str) -> Any:
    with muted(2):
        return program.load_method(name)
