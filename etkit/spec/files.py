"""A bundle's files, as its manifest lists them."""

import hashlib
from pathlib import Path, PurePosixPath
from typing import Annotated

from pydantic import AfterValidator, BaseModel

# A checkpoint's terms, which go into its bundle.
LICENCE_FILES = ["[Ll][Ii][Cc][Ee][Nn][CcSs][Ee]*", "*[_-]LICENSE*", "COPYING*", "NOTICE*", "Notice*", "USE_POLICY*"]


def _inside(name: str) -> str:
    path = PurePosixPath(name)
    if not path.parts or path.is_absolute() or ".." in path.parts or "\\" in name or ":" in name:
        raise ValueError("it points outside the bundle")
    return name


FileName = Annotated[str, AfterValidator(_inside)]


class Entry(BaseModel):
    size: int
    sha256: str

    @classmethod
    def of(cls, path: Path) -> "Entry":
        with path.open("rb") as file:
            return cls(size=path.stat().st_size, sha256=hashlib.file_digest(file, "sha256").hexdigest())
