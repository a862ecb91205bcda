"""Test equipment: runs main.ts under Node, and answers the calls that an app would make to the library's C++."""

import base64
import itertools
import json
import os
import subprocess
import tempfile
from pathlib import Path
from typing import IO, Any

import numpy as np
from native_objects import Model, Runner, Tokenizer
from PIL import Image


def run(program: Path, jobs: list[dict[str, Any]], environment: dict[str, str]) -> list[Any]:
    """The outcome of each job."""
    (to_read, node_writes), (node_reads, to_write) = os.pipe(), os.pipe()
    with tempfile.TemporaryDirectory() as folder, open(to_read, "rb") as calls, open(to_write, "w") as answers:
        file = Path(folder, "jobs.json")
        file.write_text(json.dumps(jobs, default=str))
        variables = os.environ | environment | {"APP_FOLDER": folder, "BRIDGE_PIPES": f"{node_reads},{node_writes}"}
        with tempfile.TemporaryFile() as errors:
            node = subprocess.Popen(
                ["node", program, file], env=variables, pass_fds=(node_reads, node_writes), stderr=errors
            )
            os.close(node_reads)
            os.close(node_writes)
            bridge = _Bridge(calls, answers)
            try:
                bridge.serve()
            except BaseException:
                node.kill()
                raise
            finally:
                node.wait()
            if node.returncode:
                errors.seek(0)
                raise RuntimeError(f"Node failed:\n{errors.read().decode(errors='replace')[-3000:]}")
    return bridge.outcomes


class _Bridge:
    """Its public methods are those that native.ts calls on no object."""

    def __init__(self, calls: IO[bytes], answers: IO[str]) -> None:
        self._calls, self._answers = calls, answers
        self._objects: dict[int, Any] = {}
        self._handles = itertools.count()
        self.outcomes: list[Any] = []

    def serve(self) -> None:
        while line := self._calls.readline():
            call = json.loads(line, object_hook=_unpacked)
            target = self if call["target"] is None else self._objects[call["target"]]
            callback = [self._should_stop] if call["method"] == "generate" else []
            try:
                self._send({"result": getattr(target, call["method"])(*call["args"], *callback)})
            except RuntimeError as error:  # ExecuTorch's
                self._send({"error": str(error), "code": "LOAD_FAILED" if target is self else "EXECUTION_FAILED"})

    def _send(self, message: dict[str, Any]) -> None:
        print(json.dumps(message, default=_packed), file=self._answers, flush=True)

    def _should_stop(self, token: str) -> bool:
        self._send({"token": token})
        return json.loads(self._calls.readline())

    def report(self, outcome: Any) -> None:
        self.outcomes.append(outcome)

    def open(self, kind: str, *args: Any) -> int:
        handle = next(self._handles)
        self._objects[handle] = {"runner": Runner, "model": Model, "tokenizer": Tokenizer}[kind](*args)
        return handle

    def close(self, handle: int) -> None:
        self._objects.pop(handle, None)

    def argmax(self, values: np.ndarray, shape: list[int], axis: int) -> np.ndarray:
        return values.argmax(axis).astype(np.int32)

    def resize(self, pixels: np.ndarray, shape: list[int], options: dict[str, Any]) -> np.ndarray:
        """Pillow's box filter stands in for OpenCV's `area`. Both leave a picture of the right size as it is."""
        if pixels.shape != tuple(shape) and (options["mode"], options["interpolation"]) != ("stretch", "area"):
            raise ValueError(f"The bridge can't resize with {options}.")
        return np.asarray(Image.fromarray(pixels).resize((shape[1], shape[0]), Image.Resampling.BOX))

    def channels_first(self, pixels: np.ndarray, shape: list[int], options: None) -> np.ndarray:
        return pixels.transpose(2, 0, 1)

    def normalize(self, pixels: np.ndarray, shape: list[int], options: dict[str, list[float]]) -> np.ndarray:
        alpha, beta = (np.reshape(options[name], (-1, 1, 1)) for name in ("alpha", "beta"))
        return (pixels * alpha + beta).astype(np.float32)


def _packed(array: np.ndarray) -> dict[str, Any]:
    return {"dtype": array.dtype.name, "shape": array.shape, "base64": base64.b64encode(array.tobytes()).decode()}


def _unpacked(fields: dict[str, Any]) -> Any:
    if "base64" not in fields:
        return fields
    return np.frombuffer(base64.b64decode(fields["base64"]), fields["dtype"]).reshape(fields["shape"])
