"""Learns from a chat template how its model writes a call of a tool, and reads such calls.

The template is given a call to render. It qualifies if that comes out as a JSON object with the
name and the arguments, as with Qwen 2.5 and 3, Llama 3 and Mistral. The text around the object is
the model's syntax.
"""

import contextlib
import json
import re
import secrets
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from sageserve.backends.huggingface.generation.chat_template import Chat, ChatTemplate
from sageserve.backends.huggingface.generation.text import StopFilter
from sageserve.errors import BadRequest

_NAME, _ARGUMENTS, _ANSWER = "probe_tool", {"city": "Cologne"}, "A probe of the answer"
_SCHEMA = {"type": "object", "properties": {"city": {"type": "string", "description": "A city"}}}
_TOOL = {"name": _NAME, "description": "A probe", "parameters": _SCHEMA}
# Mistral's templates take only an id of nine letters and digits.
_ID_FORMS = (("call_", 24), ("", 9))
_json = json.JSONDecoder()


class Call(NamedTuple):
    name: str
    arguments: str  # This is JSON.


@dataclass(frozen=True)
class CallSyntax:
    """The text that a model writes around the JSON objects of its calls."""

    opening: str
    separator: str | None  # With None, the template takes only one call in a message.
    closing: str
    arguments_key: str
    id_form: tuple[str, int]  # An id's prefix, and its number of digits.

    @property
    def marker(self) -> str:
        """The word that begins the calls. Without one, they can only begin the reply."""
        word = next(iter(self.opening.split()), "")
        return word if len(word) > 1 else ""

    def new_id(self) -> str:
        return _new_id(self.id_form)

    def parse(self, text: str, names: Collection[str]) -> tuple[str, list[Call]]:
        """Divide a text that begins with the opening into its calls, and whatever else it says."""
        calls: list[Call] = []
        content, position = "", 0
        while position < len(text):
            found, end = self._run_of_calls(text, position, names)
            after = text.find(self.marker, end if found else end + 1) if self.marker else -1
            position = len(text) if after < 0 else after
            calls += found
            content += text[end:position]
        return content.rstrip() if calls else content, calls

    def _run_of_calls(
        self, text: str, position: int, names: Collection[str]
    ) -> tuple[list[Call], int]:
        """Read the calls that follow an opening at this position, and return where they end."""
        calls: list[Call] = []
        glue: str | None = self.opening
        while glue is not None and (match := _loosely(glue).match(text, position)):
            value, end = _object_at(text, match.end())
            call = _as_call(value)
            # With no marker, an object with another name is an answer in JSON.
            if not (call and (self.marker or call.name in names)):
                break
            calls.append(call)
            position, glue = end, self.separator
        if calls and (match := _loosely(self.closing).match(text, position)):
            position = match.end()
        return calls, position


class CallReader:
    """Passes a reply's text on as it comes, and keeps it from where the calls may begin."""

    def __init__(self, syntax: CallSyntax, names: Collection[str]) -> None:
        self._syntax = syntax
        self._names = names
        self._filter = StopFilter([syntax.marker or syntax.opening.strip() or "{"])
        self._has_answered = False

    def add(self, piece: str) -> str:
        if self._has_answered and not self._syntax.marker:
            return piece
        text = self._filter.add(piece)
        if text.strip() and not self._syntax.marker:
            self._has_answered = True
            return text + self._filter.rest()
        return text

    def finish(self) -> tuple[str, list[Call]]:
        """Return the rest of the content, and the calls. A malformed call is content."""
        return self._syntax.parse("" if self._has_answered else self._filter.rest(), self._names)


def find_syntax(template: ChatTemplate) -> CallSyntax | None:
    """Learn how a template writes calls. Return None if it has no tools, or no calls in JSON."""
    for id_form in _ID_FORMS:
        for count in (2, 1):
            with contextlib.suppress(BadRequest):
                text = _rendered_calls(template, count, id_form)
                if len(found := list(_probe_calls_in(text))) == count:
                    (start, first_end, key), (last_start, end, _) = found[0], found[-1]
                    separator = text[first_end:last_start] if count > 1 else None
                    return CallSyntax(text[:start].lstrip(), separator, text[end:], key, id_form)
    return None


def _rendered_calls(template: ChatTemplate, count: int, id_form: tuple[str, int]) -> str:
    """Return what the template writes for so many calls in the place of an answer, or nothing."""

    def render(*replies: dict[str, Any]) -> str:
        messages = [{"role": "user", "content": "Hi"}, *replies]
        tools = [{"type": "function", "function": _TOOL}]
        return template.render(Chat(messages, tools, {"add_generation_prompt": not replies}))

    function = {"name": _NAME, "arguments": _ARGUMENTS}
    calls = [
        {"id": _new_id(id_form), "type": "function", "function": function} for _ in range(count)
    ]
    text, prompt = render({"role": "assistant", "content": "", "tool_calls": calls}), render()
    before, _, after = render({"role": "assistant", "content": _ANSWER}).partition(_ANSWER)
    head = next(filter(text.startswith, (before, prompt)), None)
    if _NAME not in prompt or head is None or not text.endswith(after):
        return ""
    return text.removeprefix(head).removesuffix(after)


def _probe_calls_in(text: str) -> Iterator[tuple[int, int, str]]:
    """Yield the start and the end of each call's object, and the key of its arguments."""
    for brace in re.finditer("{", text):
        value, end = _object_at(text, brace.start())
        if value.get("name") == _NAME:
            yield from ((brace.start(), end, key) for key in value if value[key] == _ARGUMENTS)


def _as_call(value: dict[str, Any]) -> Call | None:
    """Read a call. Small models mix up the usual keys for its arguments, so any one will do."""
    others = [each for key, each in value.items() if key not in ("name", "id", "type")] or [{}]
    if isinstance(value.get("name"), str) and len(others) == 1 and isinstance(others[0], dict):
        with contextlib.suppress(ValueError):  # Python reads NaN, which is no JSON.
            return Call(value["name"], json.dumps(others[0], allow_nan=False))
    return None


def _object_at(text: str, position: int) -> tuple[dict[str, Any], int]:
    """Read a JSON object, and return it with its end. If there is none, it is empty."""
    with contextlib.suppress(ValueError, RecursionError):
        value, end = _json.raw_decode(text, position)
        if isinstance(value, dict):
            return value, end
    return {}, position


def _loosely(text: str) -> re.Pattern[str]:
    """Match a text with any white space around its words."""
    return re.compile(r"\s*".join(["", *map(re.escape, text.split()), ""]))


def _new_id(form: tuple[str, int]) -> str:
    prefix, digits = form
    return prefix + secrets.token_hex(digits)[:digits]
