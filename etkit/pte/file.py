"""A .pte on disk: a header, the program, and segments of data."""

import hashlib
import shutil
import struct
import tempfile
from collections.abc import Sequence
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
        self._named: set[str] = set()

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

    def named(self, tensor: Tensor) -> tuple[str, int]:
        """Store a tensor that a delegate repacks. Returns its key and size.

        The key is the content's digest, because an app's cache of packed weights is shared by all its models.
        """
        data = _bytes(tensor)
        key = self._segment(data)
        self._named.add(key)
        return key, len(data)

    def delegate(self, blob: bytes) -> int:
        """Store a delegate's graph. Returns the index of its segment."""
        key = self._segment(memoryview(blob))
        return 1 + list(self._segments).index(key)

    def _segment(self, data: memoryview) -> str:
        digest = hashlib.sha256(data).hexdigest()
        if digest not in self._segments:
            # A tied head is the embedding table over again, and points into the constants.
            self._segments[digest] = (0 if digest in self._constant_indices else _append(self._others, data), len(data))
        return digest

    def finish(self, plans: Sequence[Json]) -> None:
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
            "execution_plan": plans,
            "constant_buffer": [],
            "backend_delegate_data": [],
            "segments": segments,
            "constant_segment": {"segment_index": 0, "offsets": self._constant_offsets},
            "named_data": [
                {"key": key, "segment_index": index}
                for index, key in enumerate(self._segments, 1)
                if key in self._named
            ],
        }
        [buffer] = schema.encode(schema.PROGRAM, [program])
        # The header goes between the FlatBuffer's first eight bytes and the rest, which moves the root table.
        size = len(buffer) + _HEADER.size
        header = _HEADER.pack(
            b"eh00", _HEADER.size, size, size + -size % _ALIGNMENT, constants_size + self._others.tell()
        )
        root = struct.pack("<I", int.from_bytes(buffer[:4], "little") + _HEADER.size)
        with self._path.open("wb") as file:
            _append(file, memoryview(root + buffer[4:8] + header + buffer[8:]))
            for spool in (self._constants, self._others):
                spool.seek(0)
                shutil.copyfileobj(spool, file, 1 << 24)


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
