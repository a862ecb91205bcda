"""Replies that have to fit a JSON schema. jsonschema judges them."""

import json
import re

import jsonschema
import pydantic
import pytest
import standin_templates as templates
import torch
from helpers import SMOLLM2, cli
from test_tools import exported  # noqa: F401

import etkit

WORD = {"type": "string", "maxLength": 12}
SCHEMAS = [
    {"type": "object", "properties": {"name": WORD}, "required": ["name"], "additionalProperties": False},
    {"type": "array", "items": {"type": "integer", "minimum": -3, "maximum": 40}, "minItems": 2, "maxItems": 4},
    {"enum": ["né", "語", 3, None]},
    {"anyOf": [{"type": "boolean"}, {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"}]},
    {"type": "integer", "minimum": 1, "maximum": 500},
]


@pytest.mark.parametrize("name", ["llama3", "voxtral"])
def test_a_random_model_is_held_to_any_schema(name, bundle):
    model = etkit.load(bundle(name))
    for seed, schema in enumerate(SCHEMAS * 4):
        torch.manual_seed(seed)
        reply = model.chat().send("Go", schema=schema, temperature=seed // len(SCHEMAS), top_k=5)
        assert reply.finish_reason == "stop"
        jsonschema.validate(json.loads(reply.text), schema)


def test_thinking_is_free_and_the_rest_is_not(exported):  # noqa: F811
    model = etkit.load(exported(templates.OPENED))
    close, start = model.tokenizer.convert_tokens_to_ids("</think>"), []

    def ends_its_thinking(ids, scores):
        start.append(ids.shape[1])
        return scores.index_fill(1, torch.tensor(close), 99) if len(start) == 9 else scores

    reply = model.chat().send("Go", schema={"const": "<think>a"}, logits_processor=[ends_its_thinking])
    assert reply.thinking and (reply.text, reply.token_ids.index(close)) == ('"<think>a"', 8)


def test_a_schema_in_a_requests_wrapper_holds(bundle):
    named = {"name": "answer", "strict": True, "schema": {"type": "boolean"}}
    for schema in (named, {"type": "json_schema", "json_schema": named}):
        assert etkit.load(bundle("llama3")).chat().send("Go", schema=schema).text.strip() in ("true", "false")


def test_a_reply_that_is_cut_short_says_so(bundle, tmp_path):
    (tmp_path / "s.json").write_text(json.dumps(SCHEMAS[0]))
    command = ["generate", bundle("llama3"), "--prompt", "Go", "--schema", tmp_path / "s.json"]
    assert cli(*command, "--max-new-tokens", 3, "--json").json()["finish_reason"] == "length"
    assert "--max-new-tokens" in cli(*command, "--max-new-tokens", 3).err
    jsonschema.validate(json.loads(cli(*command).out), SCHEMAS[0])


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"schema": {"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}}, "uniqueItems"),
        ({"schema": {"type": "integer", "minimum": 3, "maximum": 2}}, "can't be used"),
        ({"schema": {"type": "strng"}}, "strng"),
        ({"schema": {"age": "integer"}}, "no `type`"),
        ({"schema": {"oneOf": [{"type": "integer"}, {"type": "number"}]}}, "`anyOf`"),
        ({"schema": "{}"}, "as a dict"),
        ({"schema": SCHEMAS[0], "stop_strings": ["}"]}, "stopped early"),
        ({"schema": SCHEMAS[0], "suppress_tokens": list(range(704))}, "bar every token"),
    ],
)
def test_what_cannot_be_kept_is_refused(options, words, bundle):
    chat = etkit.load(bundle("llama3")).chat()
    with pytest.raises(etkit.UsageError, match=re.escape(words)):
        chat.send("Go", **options)
    assert chat.messages == []


def test_smollm2_fills_a_pydantic_model(bundle):
    class Person(pydantic.BaseModel, extra="forbid"):
        name: str
        age: int

    reply = etkit.load(bundle(SMOLLM2)).chat().send("Ada is 36. Give her name and age as JSON.", schema=Person)
    assert Person.model_validate_json(reply.text) == Person(name="Ada", age=36)
