"""The objects of React Native ExecuTorch's native half, on ExecuTorch's Python binding."""

import ctypes
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
import torch
from executorch.extension.pybindings import portable_lib  # noqa: F401 - before the kernels that register with it

# isort: split
from executorch.extension.llm import runner as stock
from executorch.extension.llm.custom_ops import custom_ops  # noqa: F401 - the llama:: kernels
from executorch.runtime import Runtime
from pieces import load_tokenizer, undecoded

_DTYPES = {0: "uint8", 3: "int32", 4: "int64", 6: "float32"}  # by ExecuTorch's ScalarType
_WORDS_IN_A_RUNNER = 24
Prompt = str | list[str | dict[str, Any]]


class Runner:
    """A stock runner. As in the library, its private position can be read and set."""

    def __init__(self, model: str, tokenizer: str, modalities: list[str]) -> None:
        self._is_multimodal = bool(modalities)
        self._context = _constant(model, "get_max_context_len")
        self._decoded: Callable[[list[str]], str] = "".join
        # The binding raises on part of a character, where the library's string gets no character for it.
        if tokenizer.endswith("tekken.json") or json.loads(Path(tokenizer).read_bytes())["decoder"]:
            tokenizer, self._decoded = undecoded(Path(tokenizer))
        self._runner = (stock.MultimodalRunner if modalities else stock.TextLLMRunner)(model, tokenizer)
        self._position = self._find_position(len(load_tokenizer(tokenizer).encode("a b c", 0, 0)))

    def _find_position(self, tokens: int) -> ctypes.c_int64:
        """The binding has no way to `pos_`. It is the one word of the C++ object that counts the tokens fed."""
        wrapper = ctypes.c_void_p.from_address(id(self._runner) + object.__basicsize__).value  # pybind11's pointer
        address = ctypes.c_void_p.from_address(wrapper or 0).value or 0  # the wrapper's only member
        words = [ctypes.c_int64.from_address(address + 8 * index) for index in range(_WORDS_IN_A_RUNNER)]
        self._runner.generate(self._inputs("a b c"), stock.GenerationConfig(echo=False, max_new_tokens=1))  # loads it
        for calls in (2, 3):
            self.prefill("a b c")
            words = [word for word in words if word.value == calls * tokens]
        self._runner.reset()
        [position] = words
        return position

    def _inputs(self, prompt: Prompt) -> Any:
        if not self._is_multimodal:
            return prompt
        return [
            stock.make_text_input(part)
            if isinstance(part, str)
            else stock.make_image_input(torch.tensor(part["image"]))
            for part in ([prompt] if isinstance(prompt, str) else prompt)
        ]

    def prefill(self, prompt: Prompt) -> None:
        config = [] if self._is_multimodal else [stock.GenerationConfig()]
        self._runner.prefill(self._inputs(prompt), *config)

    def generate(self, prompt: Prompt, config: dict[str, Any], should_stop: Callable[[str], bool]) -> dict[str, Any]:
        def on_token(token: str) -> None:
            if should_stop(self._decoded([token])):
                self._runner.stop()

        names = {"echo": "echo", "maxNewTokens": "max_new_tokens", "temperature": "temperature"}
        settings = stock.GenerationConfig(**{names[name]: value for name, value in config.items()})
        self._runner.generate(self._inputs(prompt), settings, on_token)
        return {}  # no timings

    def reset(self, position: int = 0) -> None:
        if not 0 <= position <= self._position.value:
            raise ValueError(f"{position} is past the cache's position.")
        if position:
            self._position.value = position
        else:
            self._runner.reset()

    def state(self) -> dict[str, int]:
        position = self._position.value
        return {"pos": position, "maxSeqLen": self._context, "remainingTokens": max(0, self._context - position)}


class Model:
    def __init__(self, path: str) -> None:
        self._path = path
        names = Runtime.get().load_program(path).method_names - {"get_model_schema"}
        # A program for each: in the binding, the methods of one share their memory.
        self._programs = {name: Runtime.get().load_program(path) for name in names}
        self._methods = {name: program.load_method(name) for name, program in self._programs.items()}

    def schema(self) -> dict[str, Any]:
        """What the file's metadata say, unless `get_model_schema` says better."""
        found = {name: _signature(method.metadata) for name, method in self._methods.items()}
        return {name: signature for name, signature in found.items() if signature} | json.loads(
            _constant(self._path, "get_model_schema")
        )

    def execute(self, name: str, inputs: list[np.ndarray]) -> list[np.ndarray]:
        return [output.numpy() for output in self._methods[name].execute([*map(torch.tensor, inputs)])]


class Tokenizer:
    """Hugging Face's, since ExecuTorch's lacks the WordPiece and Unigram that the library has added."""

    def __init__(self, path: str) -> None:
        self._tokenizer = tokenizers.Tokenizer.from_file(path)
        self.decode, self.token_to_id = self._tokenizer.decode, self._tokenizer.token_to_id
        self.vocab_size = self._tokenizer.get_vocab_size

    def encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text).ids


def _constant(path: str, name: str) -> Any:
    program = Runtime.get().load_program(path)
    return program.load_method(name).execute([])[0]


def _signature(metadata: Any) -> dict[str, Any] | None:
    """None for a constant method."""

    def described(tensor: Any) -> dict[str, Any]:
        shape = [{"kind": "constant", "value": size} for size in tensor.sizes()]
        return {"kind": "Tensor", "dtype": _DTYPES[tensor.dtype()], "shape": shape}

    if not metadata.num_inputs():
        return None
    return {
        "inputs": [described(metadata.input_tensor_meta(index)) for index in range(metadata.num_inputs())],
        "outputs": [described(metadata.output_tensor_meta(index)) for index in range(metadata.num_outputs())],
        "runtimeConstraints": [],
    }
