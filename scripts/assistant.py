"""Try a bundle as an assistant.

python scripts/assistant.py tools BUNDLE [--thinking | --no-thinking]   # a call and its result, through each interface
python scripts/assistant.py schemas BUNDLE                              # 55 replies with a schema, beside free ones
"""

import argparse
import dataclasses
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import jsonschema
from measuring import ETKIT
from transformers.utils import get_json_schema

import etkit

_QUESTION, _RESULT = "What is the weather in Oslo right now?", '{"celsius": -7, "sky": "light snow"}'
_THINGS = ["Lisbon", "the otter", "chess", "rye bread", "Saturn", "the violin", "basalt", "Iceland", "tea", "a kayak"]
_THINGS += ["Nairobi"]


def _record(**properties: Any) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}


_TEXT = {"type": "string"}
_SCHEMAS = [
    _record(name=_TEXT, description=_TEXT),
    _record(name=_TEXT, kind={"enum": ["place", "animal", "food", "other"]}, is_alive={"type": "boolean"}),
    _record(facts={"type": "array", "items": _TEXT, "minItems": 2, "maxItems": 3}),
    _record(name=_TEXT, rating={"type": "integer", "minimum": 1, "maximum": 5}, seen={**_TEXT, "format": "date"}),
    {"type": "array", "items": _record(word={**_TEXT, "maxLength": 20}, size={"type": "number"}), "maxItems": 3},
]


def get_weather(city: str) -> None:
    """Get the current weather in a city.

    Args:
        city: The city's name
    """


def tools(bundle: Path, thinking: bool | None) -> None:
    def lines(*command: object, typed: str = "") -> list[dict[str, Any]]:
        output = subprocess.run([*map(str, command)], input=typed, capture_output=True, text=True, check=True).stdout
        return [*map(json.loads, output.splitlines())]

    chat = etkit.load(bundle).chat(tools=[get_weather], thinking=thinking)
    replies = {"Python": [*map(dataclasses.asdict, (chat.send(_QUESTION), chat.send_tool_results([_RESULT])))]}
    del chat
    with tempfile.NamedTemporaryFile("w") as file:
        print(json.dumps([get_json_schema(get_weather)]), file=file, flush=True)
        options = [bundle, "--tools", file.name, *{None: [], True: ["--thinking"], False: ["--no-thinking"]}[thinking]]
        replies["etkit chat"] = lines(*ETKIT, "chat", *options, "--json", typed=f"{_QUESTION}\n/result {_RESULT}\n")
        program = Path(__file__).parent.parent / "runners/stock_text.py"
        turn = ["--say", _QUESTION, "--result", _RESULT, "--max-new-tokens", 1000]
        replies["stock runner"] = lines(sys.executable, program, *options, *turn)
    for interface, (call, answer) in replies.items():
        thought = [len(reply["thinking"] or "") for reply in (call, answer)]
        print(f"{interface}: {call['tool_calls']}, then {answer['text']!r}; characters of thinking: {thought}")


def schemas(bundle: Path) -> None:
    model, ratios, finished = etkit.load(bundle), [], 0
    for thing in _THINGS:
        for schema in _SCHEMAS:
            prompt = f"Describe {thing} as JSON with the keys {', '.join(schema.get('items', schema)['properties'])}."
            held = model.chat().send(prompt, schema=schema)
            count = len(held.token_ids)
            free = model.chat().send(prompt, max_new_tokens=count)
            ratios.append(held.timings["decode_tokens_per_second"] / free.timings["decode_tokens_per_second"])
            if held.finish_reason == "stop":
                jsonschema.validate(json.loads(held.text), schema)
                finished += 1
    print(f"{finished} of {len(ratios)} finished, and fit. Median speed: {statistics.median(ratios):.2f} of the usual.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("job", choices=["tools", "schemas"])
    parser.add_argument("bundle", type=Path)
    parser.add_argument("--thinking", action=argparse.BooleanOptionalAction)
    args = parser.parse_args()
    if args.job == "tools":
        tools(args.bundle, args.thinking)
    else:
        schemas(args.bundle)


if __name__ == "__main__":
    main()
