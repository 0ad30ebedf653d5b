"""Reads the messages, the tools and the `response_format` of a request in OpenAI's chat format."""

import json
import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from sageserve.backends.huggingface.formats.interface import given_keys
from sageserve.backends.huggingface.generation.grammar import Function, Schema
from sageserve.backends.huggingface.tasks.interface import refuse_half_character
from sageserve.errors import BadRequest

_ROLES = ("system", "developer", "user", "assistant", "tool")
_TEXT_KEYS = ("name", "tool_call_id", "reasoning_content")  # A template may use these.
_MAX_TOOLS = 128
_MAX_DEPTH = 50
_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}


class Tool(NamedTuple):
    """A function that the model may call, and how a template is told of it."""

    function: Function
    for_template: dict[str, Any]


def has_more_values(given: Any, limit: int) -> bool:
    """Whether JSON has over so many values. It looks at no more, so that a refusal is quick."""
    values, left = [given], limit
    for value in values:  # The list grows, so depth costs no recursion.
        if isinstance(value, dict | list):
            left -= len(value)
        if isinstance(value, dict) and isinstance(arguments := value.get("arguments"), str):
            left -= arguments.count(",")  # This text is JSON too.
        if left < 0:
            return True
        if isinstance(value, dict | list):
            values += value.values() if isinstance(value, dict) else value
    return False


def check_json(given: Any, place: str, max_values: float = math.inf) -> None:
    """Refuse JSON that is too large or too deep to pass on as it is, or has half of a character."""
    level, left = [given], max_values
    for _ in range(_MAX_DEPTH):
        _text("".join(each for each in level if isinstance(each, str)), place)
        containers = [each for each in level if isinstance(each, dict | list)]
        if (left := left - sum(map(len, containers))) < 0:
            raise BadRequest(f"{place} has over {max_values} values. Shorten it.", param=place)
        level = [member for each in containers for member in each]  # An object gives its keys.
        level += (value for each in containers if isinstance(each, dict) for value in each.values())
        if not level:
            return
    raise BadRequest(f"{place} is nested over {_MAX_DEPTH} levels deep. Flatten it.", param=place)


def read_messages(given: Any) -> list[dict[str, Any]]:
    """Return the messages as transformers' templates take them, each with a text as its content."""
    if not (isinstance(given, list) and given):
        raise _wrong("messages", given, 'a list such as [{"role": "user", "content": "Hi"}]')
    return [_message(each, f"messages[{index}]") for index, each in enumerate(given)]


def read_tools(given: Any) -> list[Tool]:
    """Read the tools, which `check_json` has passed."""
    if not (isinstance(given, list) and len(given) <= _MAX_TOOLS):
        raise _wrong("tools", given, f"a list of up to {_MAX_TOOLS} tools")
    tools = [_tool(each, f"tools[{index}]") for index, each in enumerate(given)]
    if len({tool.function.name for tool in tools}) < len(tools):
        raise BadRequest("Two of the tools have the same name. Rename one.", param="tools")
    return tools


def read_tool_choice(given: Any, tools: list[Tool]) -> tuple[list[Tool], bool]:
    """Return the tools that may be called, and whether one must be."""
    if given in ("auto", "none"):
        return tools if given == "auto" else [], False
    if given != "required":
        if not (isinstance(given, dict) and given.get("type") == "function"):
            raise _wrong("tool_choice", given, '"auto", "none", "required" or a function')
        function = _object(given, "tool_choice", "type", "function").get("function")
        name = _object(function, "tool_choice.function", "name").get("name")
        tools = [tool for tool in tools if tool.function.name == name]
    if not tools:
        reason = f"tool_choice is {given!r:.100}, but tools has no such function."
        raise BadRequest(reason, param="tool_choice")
    return tools, True


def read_response_format(given: Any) -> Schema | None:
    """Return the schema that the answer must match, or None if it is free text."""
    fields = _object(given, "response_format", "type", "json_schema")
    kind = fields.get("type")
    if kind == "json_schema":
        place = "response_format.json_schema"
        about = _object(fields.get(kind), place, "name", "description", "schema", "strict")
        return _any_object(about.get("schema"), f"{place}.schema")
    if kind not in ("text", "json_object") or "json_schema" in fields:
        raise _wrong("response_format.type", kind, '"text", "json_object" or "json_schema"')
    return {"type": "object"} if kind == "json_object" else None


def _message(given: Any, place: str) -> dict[str, Any]:
    # Clients send a reply back with every key that they know, and leave the unused ones empty.
    if isinstance(given, dict):
        given = {key: value for key, value in given.items() if value or key == "content"}
    known = ("role", "content", "tool_calls", "parsed", "provider_specific_fields", *_TEXT_KEYS)
    fields = _object(given, place, *known)
    if (role := fields.get("role")) not in _ROLES:
        raise _wrong(f"{place}.role", role, f"one of {', '.join(_ROLES)}")
    content = fields.get("content", "" if role == "assistant" else None)
    message: dict[str, Any] = {"role": role, "content": _content(content, f"{place}.content")}
    message |= {key: _text(fields[key], f"{place}.{key}") for key in _TEXT_KEYS if key in fields}
    if calls := fields.get("tool_calls"):
        if role != "assistant" or not isinstance(calls, list):
            raise _wrong(f"{place}.tool_calls", calls, "a list, in a message of the assistant")
        message["tool_calls"] = [
            _call(call, f"{place}.tool_calls[{index}]") for index, call in enumerate(calls)
        ]
    return message


def _content(given: Any, place: str) -> str:
    if not isinstance(given, list):
        return _text(given, place)
    texts = []
    for index, part in enumerate(given):
        if not (isinstance(part, dict) and part.get("type") == "text"):
            allowed = 'of the type "text", as the model reads no other'
            raise _wrong(f"{place}[{index}]", part, allowed)
        _object(part, f"{place}[{index}]", "type", "text", "cache_control")
        texts.append(_text(part.get("text"), f"{place}[{index}].text"))
    return "\n".join(texts)


def _call(given: Any, place: str) -> dict[str, Any]:
    """Read an earlier call. OpenAI's arguments are JSON in a text, and a template's an object."""
    fields = _object(given, place, "id", "type", "function", "index")
    keys = ("name", "arguments", "parsed_arguments")
    function = _object(fields.get("function"), f"{place}.function", *keys)
    arguments = function.get("arguments") or {}
    try:
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        raise _wrong(f"{place}.function.arguments", arguments, "a JSON object") from None
    check_json(arguments, f"{place}.function.arguments")
    return {
        "id": _text(fields.get("id", ""), f"{place}.id"),
        "type": "function",
        "function": {
            "name": _text(function.get("name"), f"{place}.function.name"),
            "arguments": _any_object(arguments, f"{place}.function.arguments"),
        },
    }


def _tool(given: Any, place: str) -> Tool:
    fields = _object(given, place, "type", "function")
    if fields.get("type") != "function":
        raise _wrong(f"{place}.type", fields.get("type"), '"function"')
    place += ".function"
    function = _object(fields.get("function"), place, "name", "description", "parameters", "strict")
    if not re.fullmatch(r"[\w.:-]{1,128}", name := _text(function.get("name"), f"{place}.name")):
        raise _wrong(f"{place}.name", name, "1 to 128 letters, digits, dots, dashes or underscores")
    _text(function.get("description", ""), f"{place}.description")
    arguments = _any_object(function.get("parameters", _NO_ARGUMENTS), f"{place}.parameters")
    is_strict = bool(function.pop("strict", False))
    for_template = {"type": "function", "function": function}
    return Tool(Function(name, {"type": "object", **arguments}, is_strict), for_template)


def _object(given: Any, place: str, *keys: str) -> dict[str, Any]:
    """Return an object without its nulls, and refuse a key that would be ignored."""
    if not isinstance(given, dict):
        raise _wrong(place, given, "an object")
    fields = given_keys(given)
    if unknown := [key for key in fields if key not in keys]:
        reason = f"{place} has {unknown[0]!r:.100}, which cannot be honoured. Leave it out."
        raise BadRequest(reason, param=place)
    return fields


def _any_object(given: Any, place: str) -> Mapping[str, Any]:
    if not isinstance(given, dict):
        raise _wrong(place, given, "a JSON object")
    return given


def _text(given: Any, place: str) -> str:
    if not isinstance(given, str):
        raise _wrong(place, given, "a text")
    refuse_half_character(given, place, param=place)
    return given


def _wrong(place: str, given: Any, allowed: str) -> BadRequest:
    return BadRequest(f"{place} is {given!r:.100}, but it must be {allowed}.", param=place)
