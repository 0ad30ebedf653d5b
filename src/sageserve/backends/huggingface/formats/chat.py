"""OpenAI's format for chat."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from sageserve.backends.huggingface.formats import messages as reading
from sageserve.backends.huggingface.formats.openai import (
    TOP_LOGPROBS,
    Fields,
    OpenAIFormat,
    Writer,
    openai_reason,
)
from sageserve.backends.huggingface.generation.chat_template import Chat, ChatTemplate
from sageserve.backends.huggingface.generation.choice import Delta, PlacedToken
from sageserve.backends.huggingface.generation.grammar import (
    CallRules,
    Grammar,
    calls_grammar,
    json_grammar,
)
from sageserve.backends.huggingface.generation.text import Vocabulary
from sageserve.backends.huggingface.generation.tool_calls import CallReader, CallSyntax, find_syntax
from sageserve.backends.huggingface.runner import RawInput
from sageserve.backends.huggingface.tasks import parameters as types
from sageserve.backends.huggingface.tasks.completion import too_long
from sageserve.backends.huggingface.tasks.generation import Generation
from sageserve.backends.huggingface.tasks.parameters import ANYTHING, FLAG, ParameterType
from sageserve.errors import BadRequest
from sageserve.protocol.frames import CHAT

_MAX_VALUES, _VALUES_PER_TOKEN = 20_000, 4  # These bound the values in a field's JSON.
_NOT_OFFERED = ("audio", "prediction", "reasoning_effort", "verbosity", "web_search_options")


class ChatFormat(OpenAIFormat):
    """Takes `messages`, with tools and a `response_format`."""

    route = CHAT
    key = "messages"
    id_prefix = "chatcmpl"
    whole_object, chunk_object = "chat.completion", "chat.completion.chunk"

    def __init__(self, task: Generation, model_name: str) -> None:
        super().__init__(task, model_name)
        self.has_route = not self.unsupported_reason  # The route then names a missing template.
        if not (self.unsupported_reason or getattr(task.pipeline.tokenizer, "chat_template", None)):
            self.unsupported_reason = (
                'This model has no chat template, so it cannot take "messages". Send a text under '
                '"prompt" or "inputs", or save the tokenizer with a chat_template.'
            )

    def example(self) -> dict[str, Any] | None:
        return {"messages": [{"role": "user", "content": "Name a river."}], "max_tokens": 16}

    def own_fields(self) -> Mapping[str, ParameterType]:
        has_switch = "enable_thinking" in self._template.source
        switches = {"enable_thinking": FLAG} if has_switch else {}
        return {
            **dict.fromkeys(("messages", "tools", "tool_choice", "response_format"), ANYTHING),
            **dict.fromkeys(_NOT_OFFERED, types.refused("it cannot be honoured")),
            **dict.fromkeys(("functions", "function_call"), types.refused("tools replace it")),
            "modalities": types.refused("the model only writes text", neutral=["text"]),
            "max_completion_tokens": types.integer(1),
            "logprobs": FLAG,
            "top_logprobs": TOP_LOGPROBS,
            "parallel_tool_calls": FLAG,
            "chat_template_kwargs": types.nested("This model's chat_template_kwargs", switches),
        }

    def read_inputs(
        self, fields: Fields, place: str
    ) -> tuple[list[RawInput], Callable[[int], Writer]]:
        if fields.get("top_logprobs") and not fields.get("logprobs"):
            raise BadRequest('top_logprobs needs "logprobs": true.', param="top_logprobs")
        top_logprobs = fields.get("top_logprobs", 0) if fields.get("logprobs") else None
        self._check_size(fields)
        offered = reading.read_tools(fields.get("tools", []))
        tools, is_required = reading.read_tool_choice(fields.get("tool_choice", "auto"), offered)
        syntax = self._require_syntax("tools") if tools else None
        chat = Chat(
            self._for_template(reading.read_messages(fields["messages"])),
            [tool.for_template for tool in offered] if tools else None,
            fields.get("chat_template_kwargs", {}),
        )
        completion = self._completion(
            chat,
            fields,
            top_logprobs=top_logprobs,
            grammar=self._grammar(fields, tools, is_required),
            shown_tokens=self._tokens_of(syntax) if syntax else (),
        )
        vocabulary = None if top_logprobs is None else self._completer.vocabulary
        names = [tool.function.name for tool in tools]
        return [RawInput(completion, {}, place)], lambda _: _Writer(vocabulary, syntax, names)

    @property
    def _template(self) -> ChatTemplate:
        return self._completer.template

    @functools.cached_property
    def _syntax(self) -> CallSyntax | None:
        return find_syntax(self._template)

    def _require_syntax(self, field: str) -> CallSyntax:
        if self._syntax is None:
            raise BadRequest(
                f"{field} needs a chat template that shows tools and writes their calls as JSON, "
                "and this model's does not. Leave out tools and their calls, or use another model.",
                param=field,
            )
        return self._syntax

    def _check_size(self, fields: Fields) -> None:
        """Refuse what is far too large before it is read, which would slow down other callers."""
        limit = self._task.counter.limit
        max_values = max(_VALUES_PER_TOKEN * limit.tokens, _MAX_VALUES)
        if reading.has_more_values(fields["messages"], max_values):
            refusal = limit.refusal(f"over {limit.tokens}", "Send fewer messages")
            raise too_long(refusal, "messages")
        for name in ("tools", "response_format"):
            reading.check_json(fields.get(name), name, _MAX_VALUES)

    def _for_template(self, messages: list[Fields]) -> list[Fields]:
        """Give a developer's message a known role, and refuse calls that would be left out."""
        for index, message in enumerate(messages):
            if message["role"] == "developer" and not self._template.mentions("developer"):
                message["role"] = "system"
            if message["role"] == "tool" or "tool_calls" in message:
                self._require_syntax(f"messages[{index}]")
        return messages

    def _grammar(
        self, fields: Fields, tools: list[reading.Tool], is_required: bool
    ) -> Grammar | None:
        """Return what the reply must match, or None if the request leaves the model free."""
        schema = reading.read_response_format(fields.get("response_format", {"type": "text"}))
        is_fixed = is_required or schema is not None
        if is_fixed and fields.get("chat_template_kwargs", {}).get("enable_thinking"):
            reason = "A reply that must be JSON or a call has no room for thoughts"
            raise BadRequest(f"{reason}. Leave out enable_thinking.", param="enable_thinking")
        if not tools:
            return None if schema is None else json_grammar(schema)
        functions = [tool.function for tool in tools]
        allows_several = fields.get("parallel_tool_calls", True)
        if allows_several and not (is_fixed or any(each.is_strict for each in functions)):
            return None
        is_named = isinstance(fields.get("tool_choice"), dict)
        syntax = self._require_syntax("tools")
        rules = CallRules(syntax, functions, is_required, allows_several and not is_named)
        return calls_grammar(self._template, rules, schema)

    def _tokens_of(self, syntax: CallSyntax) -> list[int]:
        """List the control tokens around calls, which must show in the text to be found there."""
        names = self._template.split(f"{syntax.opening}{syntax.separator}{syntax.closing}")[1::2]
        return list(map(self._template.id_of, names))


class _Writer:
    """Writes one choice of a chat. In a stream, calls come whole, after the text."""

    def __init__(
        self, vocabulary: Vocabulary | None, syntax: CallSyntax | None, names: list[str]
    ) -> None:
        """With a vocabulary, the choice has logprobs. With a syntax, it may call these names."""
        self._vocabulary = vocabulary
        self._syntax = syntax
        self._reader = CallReader(syntax, names) if syntax else None
        self._has_begun = False

    def chunks(self, delta: Delta) -> list[Fields]:
        parts = []
        if not self._has_begun:
            # OpenAI's SDK would count twice any logprobs in the first chunk of a later choice.
            parts.append(_part({"role": "assistant", "content": ""}))
            self._has_begun = True
        content, calls = self._read(delta)
        parts.append(_part({"content": content}, logprobs=self._logprobs(delta.tokens)))
        if calls:
            numbered = [{"index": index} | call for index, call in enumerate(calls)]
            parts.append(_part({"tool_calls": numbered}))
        if delta.finish_reason:
            parts.append(_part({}, reason=_reason(delta, calls)))
        return parts

    def whole(self, delta: Delta) -> Fields:
        content, calls = self._read(delta)
        message: Fields = {"role": "assistant", "content": content}
        if calls:
            message |= {"content": content if content.strip() else None, "tool_calls": calls}
        logprobs = self._logprobs(delta.tokens)
        return {"message": message, "logprobs": logprobs, "finish_reason": _reason(delta, calls)}

    def _read(self, delta: Delta) -> tuple[str, list[Fields]]:
        """Divide a delta's text into content and calls, which are known only at the end."""
        if not (self._reader and self._syntax):
            return delta.text, []
        content = self._reader.add(delta.text)
        if not delta.finish_reason:
            return content, []
        rest, calls = self._reader.finish()
        return content + rest, [
            {"id": self._syntax.new_id(), "type": "function", "function": call._asdict()}
            for call in calls
        ]

    def _logprobs(self, placed: Sequence[PlacedToken]) -> Fields | None:
        if not (vocabulary := self._vocabulary):
            return None

        def entry(id: int, logprob: float) -> Fields:
            spelling = vocabulary.spelling(id)
            name = spelling.decode(errors="backslashreplace")
            return {"token": name, "logprob": logprob, "bytes": list(spelling)}

        return {
            "content": [
                entry(token.id, token.logprob)
                | {"top_logprobs": [entry(*each) for each in token.top_logprobs]}
                for token, _ in placed
            ]
        }


def _reason(delta: Delta, calls: list[Fields]) -> str | None:
    reason = openai_reason(delta)
    return "tool_calls" if calls and reason == "stop" else reason


def _part(delta: Fields, logprobs: Fields | None = None, reason: str | None = None) -> Fields:
    return {"delta": delta, "logprobs": logprobs, "finish_reason": reason}
