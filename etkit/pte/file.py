"""A .pte on disk: a header, the program, and segments of data."""

import hashlib
import io
import shutil
import struct
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Self

import torch
from torch import Tensor

from etkit.errors import BundleError
from etkit.pte import schema
from etkit.pte.schema import Json

_ALIGNMENT = 128
_HEADER = struct.Struct("<4sIQQQ")  # magic, its own size, the program's size, where segments start, their size


class Writer:
    """Collects data on disk as it arrives. Equal bytes are stored once, whoever uses them."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._constants = tempfile.TemporaryFile(dir=path.parent)  # noqa: SIM115 - one segment, loaded whole
        self._others = tempfile.TemporaryFile(dir=path.parent)  # noqa: SIM115
        self._constant_offsets = [0]  # index 0 means "no data"
        self._constant_indices: dict[str, int] = {}
        self._segments: dict[str, tuple[int, int]] = {}  # by digest: offset in `_others`, size
        self._numbers: dict[str, int] = {}  # by digest; 0 is the constants' segment
        self._named: dict[str, str] = {}  # the digest for each key

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        try:
            self._constants.close()
        finally:
            self._others.close()

    def constant(self, tensor: Tensor) -> int:
        """Store a tensor that stays in memory as it is. Returns its `data_buffer_idx`."""
        data = _bytes(tensor)
        digest = hashlib.sha256(data).hexdigest()
        if digest not in self._constant_indices:
            self._constant_indices[digest] = len(self._constant_offsets)
            self._constant_offsets.append(_append(self._constants, data))
        return self._constant_indices[digest]

    def named(self, tensor: Tensor, packed_with: str = "") -> tuple[str, int]:
        """Store a tensor that a delegate repacks. Returns its key and size.

        An app's cache of packed weights is shared by all its models, and looks them up by this key alone. So the key
        is a digest of all that goes into the packed form: the bytes, their shape, and what `packed_with` names.
        """
        data = _bytes(tensor)
        digest = self._segment(data)
        key = hashlib.sha256(f"{digest} {list(tensor.shape)} {packed_with}".encode()).hexdigest()
        self._named[key] = digest
        return key, len(data)

    def delegate(self, blob: bytes) -> int:
        """Store a delegate's graph. Returns the index of its segment."""
        return self._numbers[self._segment(memoryview(blob))]

    def _segment(self, data: memoryview) -> str:
        digest = hashlib.sha256(data).hexdigest()
        if digest not in self._segments:
            # A tied head is the embedding table over again, and points into the constants.
            self._segments[digest] = (0 if digest in self._constant_indices else _append(self._others, data), len(data))
            self._numbers[digest] = len(self._segments)
        return digest

    def finish(self, plans: Sequence[Json]) -> "Layout":
        _append(self._constants, memoryview(bytes(_ALIGNMENT)))  # XNNPACK reads a little past a tensor's end
        constants_size = self._constants.tell()
        segments = [{"offset": 0, "size": constants_size}]
        for digest, (offset, size) in self._segments.items():
            index = self._constant_indices.get(digest)
            segments.append(
                {"offset": self._constant_offsets[index] if index else constants_size + offset, "size": size}
            )
        program = {
            "version": 0,
            "constant_buffer": [],
            "backend_delegate_data": [],
            "segments": segments,
            "constant_segment": {"segment_index": 0, "offsets": self._constant_offsets},
            "named_data": [{"key": key, "segment_index": self._numbers[digest]} for key, digest in self._named.items()],
        }
        size = constants_size + self._others.tell()
        self._constants.seek(0)
        self._others.seek(0)
        start = _write(self._path, program | {"execution_plan": plans}, size, [self._constants, self._others])
        return Layout(self._path, program, start, size)


@dataclass
class Layout:
    """Where a written file's data lies."""

    path: Path
    program: Json  # without its methods
    start: int
    size: int


class Variant:
    """Other methods over the data of a written file."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._segments = list(layout.program["segments"])
        self._delegates = io.BytesIO()

    def delegate(self, blob: bytes) -> int:
        """As `Writer.delegate`."""
        offset = self._layout.size + _append(self._delegates, memoryview(blob))
        self._segments.append({"offset": offset, "size": len(blob)})
        return len(self._segments) - 1

    def write(self, path: Path, plans: Sequence[Json]) -> None:
        program = self._layout.program | {"segments": self._segments, "execution_plan": plans}
        size = self._layout.size + self._delegates.tell()
        with self._layout.path.open("rb") as original:
            original.seek(self._layout.start)
            self._delegates.seek(0)
            _write(path, program, size, [original, self._delegates])


def _write(path: Path, program: Json, data_size: int, data: Sequence[IO[bytes]]) -> int:
    """Returns where the data starts."""
    [buffer] = schema.encode(schema.PROGRAM, [program])
    # The header goes between the FlatBuffer's first eight bytes and the rest, which moves the root table.
    size = len(buffer) + _HEADER.size
    start = size + -size % _ALIGNMENT
    header = _HEADER.pack(b"eh00", _HEADER.size, size, start, data_size)
    root = struct.pack("<I", int.from_bytes(buffer[:4], "little") + _HEADER.size)
    with path.open("wb") as file:
        _append(file, memoryview(root + buffer[4:8] + header + buffer[8:]))
        for source in data:
            shutil.copyfileobj(source, file, 1 << 24)
    return start


def read_program(path: Path) -> Json:
    """The program of anyone's .pte, without its segments."""
    with path.open("rb") as file:
        start = file.read(8 + _HEADER.size).ljust(8 + _HEADER.size, b"\0")
        magic, header_size, size, segments_start, segments_size = _HEADER.unpack(start[8:])
        if start[4:6] != b"ET":
            raise BundleError(f"{path} is not an ExecuTorch program.", "Give a .pte file or a bundle's folder.")
        if magic != b"eh00":
            size = -1
        elif segments_start + (segments_size if header_size >= _HEADER.size else 0) > path.stat().st_size:
            raise BundleError(f"{path} is truncated.", "Copy or export it again.")
        file.seek(0)
        try:
            return schema.decode(schema.PROGRAM, file.read(size))
        except ValueError as error:
            raise BundleError(f"{path} is damaged: its program can't be read.", "Copy or export it again.") from error


def _bytes(tensor: Tensor) -> memoryview:
    return tensor.contiguous().reshape(-1).view(torch.uint8).numpy().data


def _append(file: IO[bytes], data: memoryview) -> int:
    offset = file.tell()
    file.write(data)
    file.write(bytes(-len(data) % _ALIGNMENT))
    return offset
