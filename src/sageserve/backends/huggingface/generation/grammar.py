"""Holds a reply to a JSON schema or to calls of tools while it is generated, with llguidance."""

import functools
import importlib.util
import json
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from sageserve.backends.huggingface.generation.chat_template import ChatTemplate
from sageserve.backends.huggingface.generation.tool_calls import CallSyntax
from sageserve.errors import BadRequest

Schema = Mapping[str, Any]

_MAX_CHARACTERS = 200_000
# With free white space, a weak model can go on writing that until its tokens run out.
_JSON_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_ANY_TEXT = "/(?s:.*)/"


class Grammar(NamedTuple):
    """What a reply may be, in llguidance's dialect of Lark."""

    text: str
    field: str  # The request's field that has asked for it.


class Function(NamedTuple):
    """A function that a reply may call."""

    name: str
    arguments: Schema
    is_strict: bool  # Otherwise a rule of its schema that cannot be enforced is passed over.


class CallRules(NamedTuple):
    """The calls that a reply may make."""

    syntax: CallSyntax
    functions: Sequence[Function]
    is_required: bool
    allows_several: bool


def json_grammar(schema: Schema) -> Grammar:
    return Grammar(f"start: {_json_rule(schema)}", "response_format")


def calls_grammar(template: ChatTemplate, rules: CallRules, schema: Schema | None) -> Grammar:
    """Allow calls, and unless they are required an answer, which may have a schema."""
    opening = _literal(template, rules.syntax.opening)
    if rules.is_required:
        lines = [f"start: {opening} calls"]
    elif schema is not None:
        lines = [f"start: {opening} calls | answer", f"answer: {_json_rule(schema)}"]
    else:
        lines = _text_or_calls(template, rules.syntax)
    field = "tools" if schema is None else "tools or response_format"
    return Grammar("\n".join([*lines, *_calls(template, rules)]), field)


def _calls(template: ChatTemplate, rules: CallRules) -> list[str]:
    """Write the rule `calls`, for all that follows the opening."""
    syntax, lines, options = rules.syntax, [], []
    for number, (name, schema, is_strict) in enumerate(rules.functions):
        head = f'{{"name": {_quote(name)}, "{syntax.arguments_key}": '
        options.append(f'{_quote(head)} arguments_{number} "}}"')
        lines.append(f"arguments_{number}: {_json_rule(schema, is_strict)}")
    more = ""
    if rules.allows_several and syntax.separator is not None:
        more = f"({_literal(template, syntax.separator)} call)*"
    closing = _literal(template, syntax.closing)
    return [*lines, f"call: {' | '.join(options)}", f"calls: call {more} {closing}"]


def _text_or_calls(template: ChatTemplate, syntax: CallSyntax) -> list[str]:
    """Allow any text in which no call begins, and calls."""
    opening, marker = _literal(template, syntax.opening), syntax.marker
    if not marker:
        first = re.escape(syntax.opening.strip() or "{")
        return [f"start: {opening} calls | TEXT", rf"TEXT: /\s*[^\s{first}](?s:.*)/"]
    text = f"TEXT: {_ANY_TEXT} & ~({_ANY_TEXT} {_quote(marker)} {_ANY_TEXT})"
    if template.split(marker)[0]:  # The marker is no control token, so a text runs into it.
        rest = _literal(template, syntax.opening.removeprefix(marker))
        until_marker = f"until_marker[lazy]: {_ANY_TEXT} {_quote(marker)}"
        return [f"start: TEXT | until_marker {rest} calls", until_marker, text]
    thought = "".join(f"<[{id}]> TEXT? " for id in template.thought_tokens)
    optional_thought = f"({thought})?" if thought else ""
    return [f"start: TEXT? {optional_thought} ({opening} calls)?", text]


def _literal(template: ChatTemplate, text: str) -> str:
    """Write a fixed text, with its control tokens by their ids."""
    terms = [
        f"<[{template.id_of(part)}]>" if index % 2 else _quote(part)
        for index, part in enumerate(template.split(text))
        if part
    ]
    return " ".join(terms)


class GrammarCompiler:
    """Compiles grammars for one model."""

    def __init__(self, tokenizer: Any, logits: int, end_tokens: Collection[int]) -> None:
        self._tokenizer = tokenizer
        self._logits = logits
        self._end_tokens = sorted(end_tokens)

    def compile(self, grammar: Grammar) -> "GrammarConstraint":
        """Raise `BadRequest` for a grammar that cannot be enforced in full."""
        if not importlib.util.find_spec("llguidance"):
            advice = "Add it to the model's code/requirements.txt"
            raise _refusal(grammar.field, f"llguidance is not installed. {advice}.")
        if len(grammar.text) > _MAX_CHARACTERS:
            raise _refusal(grammar.field, f"it has over {_MAX_CHARACTERS} characters. Shorten it.")
        from llguidance import LLMatcher

        try:
            matcher = LLMatcher(self._vocabulary, grammar.text, log_level=0)
        except ValueError as error:
            reason = f"llguidance cannot read the tokenizer: {error}"
            raise _refusal(grammar.field, reason) from None
        if complaint := matcher.get_error():
            raise _refusal(grammar.field, complaint)
        return GrammarConstraint(matcher, grammar.field)

    @functools.cached_property
    def _vocabulary(self) -> Any:
        from llguidance.hf import from_tokenizer

        if not self._end_tokens:
            raise ValueError("The model has no token that ends a text.")
        size = max(self._logits, len(self._tokenizer))
        return from_tokenizer(self._tokenizer, n_vocab=size, eos_token=self._end_tokens)


class GrammarConstraint:
    """Forbids each token after which one sequence could no longer match its grammar."""

    def __init__(self, matcher: Any, field: str) -> None:
        self._matcher = matcher
        self._field = field

    def copy(self) -> "GrammarConstraint":
        return GrammarConstraint(self._matcher.deep_copy(), self._field)

    def apply(self, scores: torch.Tensor) -> None:
        allowed = torch.frombuffer(bytearray(self._matcher.compute_logit_bias()), dtype=torch.uint8)
        self._check()
        scores.masked_fill_((allowed[: len(scores)] == 0).to(scores.device), -torch.inf)

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def _check(self) -> None:
        """Refuse a grammar that proves too complex only now, as it would end the text early."""
        if self._matcher.is_error():
            raise _refusal(self._field, self._matcher.get_error())


def _json_rule(schema: Schema, is_strict: bool = True) -> str:
    options = _JSON_OPTIONS | {"lenient": not is_strict, "coerce_one_of": not is_strict}
    return f"%json {json.dumps({**schema, 'x-guidance': options})}"


def _quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _refusal(field: str, reason: str) -> BadRequest:
    """Make the error, without those parts of llguidance's complaint that are not for callers."""
    reason = re.sub(r"^at \d+\(\d+\): ", "", reason.strip().partition("\n")[0])
    reason = re.sub("Enable 'coerce_one_of'.*", "Use anyOf.", reason)
    return BadRequest(f"{field} cannot be enforced: {reason:.500}", param=field.split()[0])
