"""Replies that fit a JSON schema: llguidance says at each step which tokens may come."""

import json
import types
from collections.abc import Mapping, Sequence
from typing import Any

import llguidance
import llguidance.hf
import numpy as np
from torch import Tensor

from etkit.errors import UnsupportedError, UsageError, first_line, require_type
from etkit.inputs.adapters import Adapter
from etkit.spec.device import Markers

# Free white space is where small models loop. The library's ways to ignore part of a schema stay off.
_OPTIONS = {
    "whitespace_flexible": False, "whitespace_pattern": None, "item_separator": ", ", "key_separator": ": ",
    "lenient": False, "coerce_one_of": False,
}  # fmt: skip
_TELLING = {"type", "enum", "const", "$ref", "anyOf", "oneOf", "allOf", "properties", "items"}
_LONGEST_MARKER = 8  # tokens


def vocabulary_of(adapter: Adapter, size: int, stop_tokens: Sequence[int]) -> llguidance.LLTokenizer:
    tokenizer = adapter.tokenizer
    stops = list(stop_tokens) or [tokenizer.eos_token_id]
    try:
        if (pieces := adapter.token_bytes()) is None:
            return llguidance.hf.from_tokenizer(tokenizer, max(size, len(tokenizer)), stops)
        spelt = types.SimpleNamespace(eos_token_id=stops[0], bos_token_id=None, tokens=pieces)
        wrapper = llguidance.TokenizerWrapper(spelt)
        wrapper._gtokenizer = lambda text: tokenizer.encode(text, add_special_tokens=False)
        return llguidance.LLTokenizer(wrapper, max(size, len(pieces)), stops)
    except (ValueError, TypeError) as error:
        cause = f"This model's tokenizer can't be held to a schema: {first_line(error)}."
        raise UnsupportedError(cause, "Leave the schema out.") from error


def grammar_of(schema: Any, tokenizer: Any) -> str:
    if hasattr(schema, "model_json_schema"):
        schema = schema.model_json_schema()
    require_type("schema", schema, Mapping, "a JSON schema as a dict, or a pydantic model")
    schema = _unwrapped(schema)
    try:
        text = json.dumps({**schema, "x-guidance": _OPTIONS}, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise UsageError(f"The schema is not JSON: {first_line(error)}.", "Mend it.") from error
    grammar = llguidance.LLMatcher.grammar_from_json_schema(text)
    if problem := llguidance.LLMatcher.validate_grammar(grammar):
        remedy = "Write `anyOf` in its place." if "oneOf" in problem else "Change or drop that part."
        cause = first_line(ValueError(problem.partition("Enable")[0]))
        raise UsageError(f"The schema can't be used: {cause}.", remedy)
    # Text that the schema fixes is tokenized as usual, which would turn a marker in it into a control token.
    has_marker = any(token in text for token in _added_tokens(tokenizer) if token.strip())
    options = json.dumps({"no_forcing": has_marker})
    # A reply may begin with the space of a word's start, or with a line break after its thinking.
    return llguidance.LLMatcher.grammar_from_lark(f"%llguidance {options}\nstart: /[ \\n]{{1,2}}/? %json {text}")


def _unwrapped(schema: Mapping[str, Any]) -> Mapping[str, Any]:
    """JSON Schema ignores keys that it doesn't know, so a wrapper around a schema would allow anything."""
    for key in ("json_schema", "schema"):
        if isinstance(schema.get(key), Mapping):
            schema = schema[key]
    if schema and not schema.keys() & _TELLING:
        raise UsageError(
            "The schema says nothing of what a reply is: it has no `type`.",
            'Write it as {"type": "object", "properties": {"age": {"type": "integer"}}, "required": ["age"]}.',
        )
    return schema


def _added_tokens(tokenizer: Any) -> dict[str, int]:
    return tokenizer.get_added_vocab() if hasattr(tokenizer, "backend_tokenizer") else {}


class Constraint:
    """A logits processor, with `is_finished` as the stopping criterion. Thinking before the JSON is free."""

    def __init__(
        self, vocabulary: llguidance.LLTokenizer, grammar: str, tokenizer: Any, markers: Markers | None, before: str
    ) -> None:
        """`before` is the end of the prompt, which may open the thinking or close it."""
        self._matcher = llguidance.LLMatcher(vocabulary, grammar, log_level=0)
        self._stops, self._tokenizer, self._markers = vocabulary.eos_tokens, tokenizer, markers
        self._thought: list[int] | None = None  # while the model thinks
        self._opening: int | None = None  # the token with which it may still begin to
        if markers and before.rstrip().endswith(markers["open"].rstrip()):
            self._thought = []
        elif markers and not before.rstrip().endswith(markers["close"].rstrip()):
            first = tokenizer.encode(markers["open"], add_special_tokens=False)[0]
            self._opening = first if first in _added_tokens(tokenizer).values() else None

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        row = scores.numpy()[0]
        if self._thought is not None:
            row[self._stops] = -np.inf
            return scores
        is_barred = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8, len(row)) == 0
        if self._opening is not None:
            is_barred[self._opening] = False
        np.putmask(row, is_barred, -np.inf)
        if self._matcher.is_error():
            cause = f"The schema is too intricate to follow: {first_line(ValueError(self._matcher.get_error()))}."
            raise UsageError(cause, "Simplify it.")
        if row.max() == -np.inf:
            raise UsageError("The generation options bar every token that the schema allows.", "Leave them out.")
        return scores

    def is_finished(self, input_ids: Tensor, scores: Any) -> bool:
        token, opening, self._opening = int(input_ids[0, -1]), self._opening, None
        if token == opening:
            self._thought = []
        elif self._thought is not None and self._markers:
            self._thought.append(token)
            if self._markers["close"] in self._tokenizer.decode(self._thought[-_LONGEST_MARKER:]):
                self._thought = None
        else:
            self._matcher.consume_token(token)
            return self._matcher.is_stopped() and not self._matcher.is_error()
        return False
