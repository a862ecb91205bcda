"""How an app lists its tools in a prompt, and finds the calls in a reply."""

import json
import re

from etkit.inputs.dialect import ARGUMENT, Dialect, SampleCall
from etkit.inputs.messages import as_list
from etkit.inputs.tools import Tool
from etkit.spec.device import Calls, Listing

SAMPLE_TOOLS = [SampleCall().tool, SampleCall("otherword").tool]
# For the check: what the notations write differently.
_PARAMETERS = {
    "type": "object",
    "properties": {
        "où": {"type": "string", "description": 'A "quoted" <word> & it\'s\non two lines', "enum": ["a", "b"]},
        "count": {"type": "integer", "default": 3, "nullable": True},
    },
    "required": [],
}
OTHER_TOOLS = [
    {"type": "function", "function": {"name": f"tool_{number}", "description": "Größe 語", "parameters": _PARAMETERS}}
    for number in range(3)
]
_TAG = re.compile(r"<[^<>]+>|\[[A-Z_]+\]")


def listed(tools: list[Tool], listing: Listing) -> str:
    def written(value: object) -> str:
        if listing["notation"] == "python":
            return repr(value)
        return json.dumps(value, indent=listing["indent"], ensure_ascii=False)

    return written(tools) if listing["between"] is None else listing["between"].join(map(written, tools))


def listing_in(prompt: str, system: str) -> Listing | None:
    """How `prompt` has `SAMPLE_TOOLS`, if in a notation that an app can write. `system` is its system message."""
    is_first = prompt.find(SampleCall().name) < prompt.find(system)
    listings = [Listing(notation="json", indent=size, between=None, before_system=is_first) for size in (None, 2, 4)]
    for listing in [*listings, Listing(notation="python", indent=None, between=None, before_system=is_first)]:
        if listed(SAMPLE_TOOLS, listing) in prompt:
            return listing
        listing["between"] = ""
        first, second = (re.escape(listed([tool], listing)) for tool in SAMPLE_TOOLS)
        if found := re.search(f"{first}(.*?){second}", prompt, re.DOTALL):
            listing["between"] = found[1]
            return listing
    return None


def call_markers(dialect: Dialect) -> Calls:
    """Where the response template has patterns, the markers are the tags around the template's own call."""
    region, example = dialect.call_region, (dialect.sample_call or "").strip()
    opening, closing = as_list(region.get("open")), as_list(region.get("close"))
    before, _, after = example.rpartition(ARGUMENT)
    if not opening:
        thinking = dialect.thinking_markers
        opening = _TAG.findall(before.rpartition(thinking["close"])[2] if thinking else before)[:1]
        closing = closing or _TAG.findall(after)[-1:]
    if opening and opening[0] in example:
        example = example[example.index(opening[0]) :]
    is_json = region.get("content") == "json" and not region.get("content_args") and "{name}" not in str(region)
    return Calls(open=opening, close=closing, is_json=is_json, example=example or None)
