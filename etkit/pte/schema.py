"""ExecuTorch's FlatBuffers schemas, through the compiler that its wheel ships.

Going by the schemas, and not by ExecuTorch's Python classes, ties etkit to the published format only, and saves
several seconds of imports.
"""

import functools
import importlib.util
import json
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import yaml

from etkit.errors import EtkitError

Json = dict[str, Any]

PROGRAM = "exir/_serialize/program.fbs"
XNNPACK_GRAPH = "backends/xnnpack/serialization/schema.fbs"
XNNPACK_BACKEND = "XnnpackBackend"

SCALAR_TYPES = {
    torch.uint8: ("BYTE", 0),
    torch.int8: ("CHAR", 1),
    torch.int16: ("SHORT", 2),
    torch.int32: ("INT", 3),
    torch.int64: ("LONG", 4),
    torch.float16: ("HALF", 5),
    torch.float32: ("FLOAT", 6),
    torch.float64: ("DOUBLE", 7),
    torch.bool: ("BOOL", 11),
    torch.bfloat16: ("BFLOAT16", 15),
}


def installed(relative: str) -> Path:
    """A file of the installed executorch package, found without importing it."""
    spec = importlib.util.find_spec("executorch")
    for root in (spec and spec.submodule_search_locations) or ():
        for path in Path(root).glob(relative):
            return path
    raise EtkitError(f"The installed executorch package has no {relative}.", "Install etkit again.")


@functools.cache
def portable_kernels() -> frozenset[str]:
    """The ATen operators, such as 'add.out', that every stock runtime has."""
    return frozenset(entry["op"] for entry in _kernel_list("portable/functions.yaml") if "op" in entry)


def _kernel_list(name: str) -> list[Json]:
    return yaml.load(installed(f"kernels/{name}").read_bytes(), getattr(yaml, "CSafeLoader", yaml.SafeLoader))


def encode(schema: str, documents: Sequence[Json]) -> list[bytes]:
    contents = [json.dumps(document).encode() for document in documents]
    return _convert(schema, contents, "json", ["--binary"], [])


def decode(schema: str, buffer: bytes) -> Json:
    options = ["--json", "--strict-json", "--defaults-json", "--raw-binary", "--allow-non-utf8"]
    [text] = _convert(schema, [buffer], "bin", options, ["--"])
    return json.loads(text.replace(b" inf", b" 1e999").replace(b" -inf", b" -1e999"))  # JSON has no infinity


def _convert(
    schema: str, contents: Sequence[bytes], suffix: str, options: list[str], separator: list[str]
) -> list[bytes]:
    if not contents:
        return []
    with tempfile.TemporaryDirectory() as scratch:
        names = [f"{index}.{suffix}" for index in range(len(contents))]
        for name, content in zip(names, contents, strict=True):
            Path(scratch, name).write_bytes(content)
        compiler, schema_file = str(installed("data/bin/flatc*")), str(installed(schema))
        command = [compiler, *options, "-o", "out", schema_file, *separator, *names]
        result = subprocess.run(command, cwd=scratch, capture_output=True, text=True, errors="replace", check=False)
        if result.returncode:
            raise ValueError(f"not a valid FlatBuffer: {(result.stderr or result.stdout)[-300:].strip()}")
        return [file.read_bytes() for file in sorted(Path(scratch, "out").iterdir(), key=lambda file: int(file.stem))]
