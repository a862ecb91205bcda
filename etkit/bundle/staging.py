"""Build a bundle beside its place, and put it there whole or not at all."""

import contextlib
import ctypes
import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from etkit.errors import BundleError, EtkitError, UsageError
from etkit.spec.manifest import FILE_NAME, read_manifest

_ELSEWHERE = "Choose another folder with -o."
_LOCK, _NEW, _OLD = "lock", "new", "old"
_AT_FDCWD, _EXCHANGE = -100, 2


@contextlib.contextmanager
def staged(output: Path, force: bool) -> Iterator[tuple[Path, Path]]:
    """Yields a folder that becomes `output` if the block succeeds, and a scratch folder on the same disk."""
    output = output.resolve()
    if output in (Path.cwd(), *Path.cwd().parents):
        raise UsageError(f"A bundle can't replace {output}, which you are working in.", _ELSEWHERE)
    work = output.with_name(f".{output.name}.etkit-partial")
    if work.is_dir() and any(work.iterdir()) and not (work / _LOCK).exists():
        raise UsageError(f"{work} is in the way, and etkit didn't write it.", _ELSEWHERE)
    work.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(work / _LOCK, blocking=False).acquire()
    except Timeout as error:
        raise EtkitError(f"Another export to {output} is running.", f"Wait for it. {_ELSEWHERE}") from error
    with lock:
        try:
            _clear(work, output)  # what a killed export left
            _foreign_files(output, force)
            for name in (_NEW, "scratch"):
                (work / name).mkdir()
            yield work / _NEW, work / "scratch"
            _publish(work, output, _foreign_files(output, force))
        finally:
            _clear(work, output)
            with contextlib.suppress(OSError):
                (work / _LOCK).unlink()
                work.rmdir()


def _clear(work: Path, output: Path) -> None:
    if (work / _OLD).exists() and not output.exists():
        (work / _OLD).rename(output)
    for name in (_NEW, _OLD, "scratch"):
        shutil.rmtree(work / name, ignore_errors=True)


def _foreign_files(output: Path, force: bool) -> list[Path]:
    """What others put into the bundle at `output`. Refuses unless all the rest may be replaced."""
    if not output.exists() or (output.is_dir() and not any(output.iterdir())):
        return []
    try:
        manifest = read_manifest(output)
    except BundleError as error:
        raise UsageError(
            f"{output} exists, and is not a bundle that etkit can replace.", f"Move it away. {_ELSEWHERE}"
        ) from error
    if not force:
        raise UsageError(f"{output} already holds a bundle.", f"Pass --force to replace it. {_ELSEWHERE}")
    for name, change in manifest.changed_files(output).items():
        if change != "missing":
            raise UsageError(
                f"{output / name} has changed since etkit wrote it, so etkit won't replace it.",
                f"Move or delete it. {_ELSEWHERE}",
            )
    paths = (path.relative_to(output) for path in sorted(output.rglob("*")))
    return [path for path in paths if path.as_posix() not in (FILE_NAME, *manifest.files)]


def _publish(work: Path, output: Path, foreign: list[Path]) -> None:
    new = work / _NEW
    for file in filter(Path.is_file, new.rglob("*")):
        with file.open("rb+") as written:
            os.fsync(written.fileno())
    for path in foreign:
        if _is_folder(output / path):
            (new / path).mkdir(exist_ok=True)
        elif (new / path).exists():
            raise UsageError(
                f"The new bundle would overwrite {output / path}, which etkit didn't write.",
                f"Move it away. {_ELSEWHERE}",
            )
        else:
            shutil.copy2(output / path, new / path, follow_symlinks=False)
    for path in [*foreign, Path()]:
        if _is_folder(output / path):
            _copy_permissions(output / path, new / path)
    if not (output.exists() and _exchange(new, output)):
        if output.exists():
            output.rename(work / _OLD)  # the next export puts it back if this one dies here
        new.rename(output)


def _is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def _copy_permissions(old: Path, new: Path) -> None:
    with contextlib.suppress(PermissionError):  # only root can give a folder away
        os.chown(new, -1, old.stat().st_gid)
        os.chown(new, old.stat().st_uid, -1)
    shutil.copystat(old, new)  # with its access control lists
    os.utime(new)


def _exchange(first: Path, second: Path) -> bool:
    """Swap two folders in one step, where the system can."""
    names = os.fsencode(first), os.fsencode(second)
    if sys.platform == "darwin":
        return ctypes.CDLL(None).renamex_np(*names, _EXCHANGE) == 0
    rename = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    return rename is not None and rename(_AT_FDCWD, names[0], _AT_FDCWD, names[1], _EXCHANGE) == 0
