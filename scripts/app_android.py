"""Build runners/android, and run it in a JVM on ExecuTorch's Android library. It needs a JDK, Maven, npm and cc.

python scripts/app_android.py   # compiles and lints
"""

import hashlib
import json
import os
import subprocess
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import android_on_linux
import numpy as np
from filelock import FileLock
from PIL import Image

_ROOT = Path(__file__).parent.parent
_SOURCE, _BUILD = _ROOT / "runners/android", _ROOT / "build/android"
_NATIVE, _TARGET = _BUILD / "native", _BUILD / "target"
_MAVEN = ["mvn", "--batch-mode", "--quiet", "-Dstyle.color=never", "--file", str(_SOURCE / "pom.xml")]
_MAVEN += [f"-Doutput={_TARGET}", f"-Dexecutorch.jar={_NATIVE / 'executorch.jar'}"]
_LONGEST = 900  # seconds of a JVM's run

Step = dict[str, Any]  # as App.kt takes it, but with each picture as Pillow's, and each sound as samples and their rate


def lint() -> None:
    _build()
    subprocess.run([*_MAVEN, "ktlint:check"], check=True)


def chat(bundle: Path, turns: list[str], max_new_tokens: int, system: str | None) -> list[dict[str, Any]]:
    return run([{"bundle": bundle, "say": text, "max_new_tokens": max_new_tokens, "system": system} for text in turns])


def run(steps: list[Step]) -> list[dict[str, Any]]:
    """All in one process."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "steps.json").write_text(json.dumps(steps, default=lambda value: _as_file(value, folder)))
        java("etkit.AppKt", folder)
        return [*map(json.loads, (folder / "results.jsonl").read_bytes().splitlines())]


def sound(samples: np.ndarray, rate: int) -> Step:
    return {"file": samples, "rate": rate, "channels": samples.size // len(samples)}


def java(*arguments: object) -> None:
    _build()
    jars = (_TARGET / "classpath").read_text()
    classes = os.pathsep.join(map(str, [_TARGET / "classes", _TARGET / "test-classes", _NATIVE / "fbjni.jar", jars]))
    # The JVM's own C++ library would otherwise handle the Android libraries' exceptions.
    loading = {"LD_LIBRARY_PATH": str(_NATIVE), "LD_PRELOAD": str(_NATIVE / "libc++_shared.so")}
    offline = {"OPT_OUT_TRACKING": "true", "DJL_OFFLINE": "true"}  # or DJL's tokenizers report their use
    command = ["java", f"-XX:ErrorFile={_BUILD}/crash.log", "-Dfile.encoding=UTF-8", "-cp", classes]
    child = subprocess.run(
        [*command, *map(str, arguments)], env=os.environ | loading | offline, capture_output=True, text=True,
        errors="replace", check=False, timeout=_LONGEST,
    )  # fmt: skip
    if child.returncode:
        raise RuntimeError(f"The JVM failed:\n{child.stdout[-3000:]}\n{child.stderr[-3000:]}")


def _as_file(value: Path | Image.Image | np.ndarray, folder: Path) -> Any:
    if isinstance(value, Path):
        return str(value.absolute())
    file = folder / str(len(os.listdir(folder)))
    if isinstance(value, np.ndarray):
        value.astype("<f4").tofile(file)
        return file.name
    file.write_bytes(value.convert("RGB").tobytes())
    return {"file": file.name, "width": value.width, "height": value.height}


def _build() -> None:
    """Each part only if its source has changed."""
    _BUILD.mkdir(parents=True, exist_ok=True)
    shim = _SOURCE / "src/test/c/bionic.c"
    with FileLock(_BUILD / "lock"):
        if _stamp(_NATIVE) != (digest := _digest([shim, Path(android_on_linux.__file__)])):
            android_on_linux.install(_NATIVE, _MAVEN, shim)
            (_NATIVE / "stamp").write_text(digest)
        if _stamp(_TARGET) != (digest := _digest([_SOURCE / "pom.xml", *sorted(_SOURCE.rglob("*.kt"))])):
            goals = ["kotlin:compile", "kotlin:test-compile", "dependency:build-classpath"]
            command = [*_MAVEN, *goals, f"-Dmdep.outputFile={_TARGET / 'classpath'}"]
            subprocess.run(command, check=True, stdout=2)
            (_TARGET / "stamp").write_text(digest)


def _stamp(folder: Path) -> str | None:
    return (folder / "stamp").read_text() if (folder / "stamp").exists() else None


def _digest(files: Iterable[Path]) -> str:
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


if __name__ == "__main__":
    lint()
