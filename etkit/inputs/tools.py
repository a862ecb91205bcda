"""The tools that a model may call, as its template takes them."""

import inspect
import json
from collections.abc import Mapping
from typing import Any

from etkit.errors import UsageError, first_line, require_type

Tool = dict[str, Any]  # a JSON schema, bare or inside {"type": "function", "function": ...}

_FORM = 'Write a tool as {"type": "function", "function": {"name": ..., "description": ..., "parameters": {...}}}.'


def tool_schemas(tools: Any) -> list[Tool]:
    """Of Python functions and JSON schemas."""
    require_type("tools", tools, list | tuple | None, "a list of functions or JSON schemas")
    schemas = [_schema(tool, number) for number, tool in enumerate(tools or (), 1)]
    names = [function_of(schema)["name"] for schema in schemas]
    if len(set(names)) < len(names):
        raise UsageError(f"Two tools are named '{max(names, key=names.count)}'.", "Give each a name of its own.")
    return schemas


def function_of(tool: Tool) -> dict[str, Any]:
    return tool.get("function", tool)


def _schema(tool: Any, number: int) -> Tool:
    if inspect.isfunction(tool) or inspect.ismethod(tool):
        return _of_function(tool)
    function = tool.get("function", tool) if isinstance(tool, Mapping) else None
    if not (isinstance(function, Mapping) and isinstance(function.get("name"), str) and function["name"]):
        raise UsageError(f"Tool {number} is neither a function nor a schema with a name.", _FORM)
    parameters = function.get("parameters") or {}
    if not (isinstance(parameters, Mapping) and isinstance(parameters.get("required", []), list | tuple)):
        raise UsageError(f"The parameters of the tool '{function['name']}' are not an object's schema.", _FORM)
    try:
        return json.loads(json.dumps(tool))
    except (TypeError, ValueError) as error:
        raise UsageError(f"The tool '{function['name']}' is not JSON: {first_line(error)}.", _FORM) from error


def _of_function(function: Any) -> Tool:
    from transformers.utils.chat_template_utils import (
        DocstringParsingException,
        TypeHintParsingException,
        get_json_schema,
    )

    try:
        return get_json_schema(function)
    except (DocstringParsingException, TypeHintParsingException) as error:
        remedy = "Give it type hints, and a docstring that describes each argument under `Args:`."
        raise UsageError(f"{first_line(error).rstrip('!')}.", remedy) from error
