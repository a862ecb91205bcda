"""A reply's thinking, text and calls, by the markers in etkit.json."""

import json
import re
from dataclasses import dataclass, field
from typing import Any

from prompts import Bundle


@dataclass
class Reply:
    text: str
    said: str  # all but the thinking
    thinking: str | None = None
    tool_calls: list[dict[str, Any]] = field(default_factory=list)
    malformed_calls: list[dict[str, str]] = field(default_factory=list)


def read_reply(text: str, prompt: str, bundle: Bundle, has_stopped: bool) -> Reply:
    """`prompt` is the text before it, whose end may open the thinking."""
    reply, markers = Reply(text, text), bundle.prompt.get("thinking", {}).get("markers")
    if markers and (prompt.rstrip().endswith(opening := markers["open"].strip()) or text.lstrip().startswith(opening)):
        thinking, closing, said = text.lstrip().removeprefix(opening).partition(markers["close"])
        if has_stopped and not closing:  # the model answered without closing its thinking
            thinking, said = "", thinking
        reply = Reply(said.strip(), said.lstrip(), thinking.strip() or None)
    if not bundle.settings.tools:
        return reply
    calls = bundle.prompt["tools"]["calls"]
    opening = "|".join(map(re.escape, calls["open"])) or r'\A\s*(?=\{\s*"name")'
    closing = "|".join([*map(re.escape, calls["close"]), r"\Z"])
    pattern = re.compile(f"(?:{opening})(.*?)(?:{closing})", re.DOTALL)
    for found in pattern.finditer(reply.said):
        reply.text = pattern.sub("", reply.said).strip()
        try:
            reply.tool_calls += _calls(found[1], bundle.settings.tools) if calls["is_json"] else [{"text": found[0]}]
        except ValueError as error:
            reply.malformed_calls.append({"text": found[0].strip(), "problem": str(error)})
    return reply


def _calls(text: str, tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
    functions = {function["name"]: function for function in (tool.get("function", tool) for tool in tools)}
    found, calls = json.loads(text), []
    for call in found if isinstance(found, list) and found else [found]:
        if not (isinstance(call, dict) and str(call.get("name")) in functions):
            raise ValueError("it names none of the tools")
        arguments = call.get("arguments", call.get("parameters", {}))
        required = (functions[call["name"]].get("parameters") or {}).get("required", [])
        if not (isinstance(arguments, dict) and all(name in arguments for name in required)):
            raise ValueError("it lacks an argument")
        calls.append({"name": call["name"], "arguments": arguments})
    return calls
