"""Run a program of runners/ in a process that can import neither etkit nor transformers."""

import json
import multiprocessing
import os
import runpy
import sys
import tempfile
from pathlib import Path

_RUNNERS = Path(__file__).parent.parent / "runners"
# What takes a program seconds to import. The runtime and its kernels are left for the program itself to load.
_IMPORTED_ONCE = ["torch", "torch._inductor.lowering", "executorch.exir"]


def run_app(program, bundle, *args):
    """Its turns."""
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload(_IMPORTED_ONCE)
    argv = [*map(str, [_RUNNERS / f"{program}.py", bundle, *args])]
    with tempfile.NamedTemporaryFile() as out, tempfile.NamedTemporaryFile() as err:
        process = processes.Process(target=_as_main, args=(argv, out.name, err.name))
        process.start()
        process.join()
        assert process.exitcode == 0, err.read().decode(errors="replace")[-2000:]
        return [json.loads(line) for line in out.read().splitlines()]


def _as_main(argv, out, err):
    for number, file in enumerate([out, err], 1):
        os.dup2(os.open(file, os.O_WRONLY), number)
    assert not {"etkit", "transformers"} & sys.modules.keys()
    sys.modules.update(etkit=None, transformers=None)
    sys.argv, sys.dont_write_bytecode = argv, True
    sys.path.insert(0, str(_RUNNERS))
    runpy.run_path(argv[0], run_name="__main__")
