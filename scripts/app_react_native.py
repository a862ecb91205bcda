"""Build runners/react-native, and run it under Node with React Native ExecuTorch's own TypeScript.

python scripts/app_react_native.py    runs the linter and the type checker

The wheel ships runners/ whole, so all is installed and built in a copy, build/react-native.
"""

import ctypes
import functools
import hashlib
import importlib
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from filelock import FileLock

from etkit.quiet import muted

ROOT = Path(__file__).resolve().parent.parent
SOURCE, BUILD = ROOT / "runners/react-native", ROOT / "build/react-native"
_PROGRAM = BUILD / "main.mjs"
_FOR_THE_BRIDGE = ROOT / "runners/pieces.py"
_AS_ON_ANDROID = {
    "text": "text", "thinking": "thinking", "toolCalls": "tool_calls", "finishReason": "finish_reason",
    "trimmedTurns": "trimmed_turns", "streamed": "pieces",
}  # fmt: skip


def chat(bundle: Path, turns: list[str], max_new_tokens: int, system: str | None) -> list[dict]:
    """The greedy reply to each turn."""
    settings = {"maxNewTokens": max_new_tokens, "system": system}
    steps = [{"say": turn} for turn in turns]
    [outcome] = run([{"job": "chat", "folder": Path(bundle).resolve(), "settings": settings, "steps": steps}])
    replies = outcome if isinstance(outcome, list) else [outcome]
    for reply in replies:
        if "error" in reply:
            raise RuntimeError(reply["error"])
    return [{name: reply[key] for key, name in _AS_ON_ANDROID.items()} for reply in replies]


def lint() -> None:
    _build()
    _tool("biome", "ci", "--error-on-warnings", "--colors=off")
    _tool("tsc")


def run(jobs: list[dict[str, Any]], **environment: str) -> list[Any]:
    """The outcome of each job. Its key `job` names a function of test/jobs.ts, which gets the other keys."""
    _build()
    if str(BUILD / "test") not in sys.path:
        sys.path.append(str(BUILD / "test"))
    with muted(1), muted(2):  # the stock runners print as they go
        try:
            return importlib.import_module("bridge").run(_PROGRAM, jobs, environment)
        finally:
            ctypes.CDLL(None).fflush(None)


@functools.cache
def _build() -> None:
    if not (shutil.which("node") and shutil.which("npm")):
        raise RuntimeError("There is no Node.js. Install version 20 or later, with npm.")
    BUILD.mkdir(parents=True, exist_ok=True)
    with FileLock(BUILD.with_suffix(".lock")):
        _if_changed("installed", SOURCE.glob("package*.json"), _install)
        _if_changed("compiled", [*SOURCE.rglob("*.*"), _FOR_THE_BRIDGE, Path(__file__)], _compile)


def _if_changed(name: str, files: Iterable[Path], step: Callable[[], None]) -> None:
    digest, stamp = hashlib.sha256(), BUILD / f".{name}"
    for file in sorted(files):
        digest.update(file.name.encode() + file.read_bytes())
    if not stamp.is_file() or stamp.read_text() != digest.hexdigest():
        stamp.unlink(missing_ok=True)
        step()
        stamp.write_text(digest.hexdigest())


def _install() -> None:
    for file in SOURCE.glob("package*.json"):
        shutil.copy(file, BUILD)
    # Neither the library's script, which downloads its binaries for phones, nor React Native itself is of use here.
    _command("npm", "ci", "--ignore-scripts", "--legacy-peer-deps", "--no-audit", "--no-fund")


def _compile() -> None:
    for folder in ("src", "test"):
        shutil.rmtree(BUILD / folder, ignore_errors=True)
    shutil.copytree(SOURCE, BUILD, dirs_exist_ok=True)
    shutil.copy(_FOR_THE_BRIDGE, BUILD / "test")
    aliases = [f"--alias:{stub.stem}=./test/stubs/{stub.name}" for stub in (SOURCE / "test/stubs").glob("*.ts")]
    options = ["--bundle", "--platform=node", "--format=esm", "--conditions=source", "--external:@kesha-antonov/*"]
    _tool("esbuild", "test/main.ts", f"--outfile={_PROGRAM}", *options, *aliases)


def _tool(name: str, *args: str) -> None:
    _command(str(BUILD / "node_modules/.bin" / name), *args)


def _command(*args: str) -> None:
    child = subprocess.run(args, cwd=BUILD, capture_output=True, text=True, check=False)
    if child.returncode:
        raise RuntimeError(f"{Path(args[0]).name} failed:\n{child.stdout}{child.stderr}")


if __name__ == "__main__":
    lint()
