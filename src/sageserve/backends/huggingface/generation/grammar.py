"""Holds a reply to a JSON schema or to calls of tools while it is generated, with llguidance."""

import functools
import importlib.util
import json
import re
from collections.abc import Collection, Mapping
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


class CallRules(NamedTuple):
    """The calls that a reply may make."""

    syntax: CallSyntax
    functions: Mapping[str, Schema]  # The schema of each function's arguments, by its name.
    is_required: bool
    allows_several: bool


def json_grammar(schema: Schema) -> Grammar:
    return Grammar(f"start: {_json_rule(schema)}", "response_format")


def calls_grammar(template: ChatTemplate, rules: CallRules, answer: Schema | None) -> Grammar:
    """Allow calls, and unless they are required an answer, which may have a schema."""
    syntax, marker = rules.syntax, rules.syntax.marker

    def literal(text: str) -> str:
        parts = enumerate(template.split(text))
        return " ".join(f"<[{template.id_of(p)}]>" if i % 2 else _quote(p) for i, p in parts if p)

    lines, options = [], []
    for number, (name, schema) in enumerate(rules.functions.items()):
        head = f'{{"name": {json.dumps(name)}, "{syntax.arguments_key}": '
        options.append(f'{_quote(head)} arguments_{number} "}}"')
        lines.append(f"arguments_{number}: {_json_rule(schema)}")
    may_repeat = rules.allows_several and syntax.separator is not None
    more = f"({literal(syntax.separator or '')} call)*" if may_repeat else ""
    lines += [f"call: {' | '.join(options)}", f"calls: call {more} {literal(syntax.closing)}"]

    start = f"{literal(syntax.opening)} calls"
    if rules.is_required:
        pass
    elif answer is not None:
        start += " | answer"
        lines.append(f"answer: {_json_rule(answer)}")
    elif not marker:
        start += " | TEXT"
        lines.append(r"TEXT: /\s*[^\s{\[](?s:.*)/")
    else:
        lines.append(f"TEXT: {_ANY_TEXT} & ~({_ANY_TEXT} {_quote(marker)} {_ANY_TEXT})")
        if template.split(marker)[0]:  # The marker is plain text, so the text ends where it does.
            start = f"TEXT | until_marker {literal(syntax.opening.removeprefix(marker))} calls"
            lines.append(f"until_marker[lazy]: {_ANY_TEXT} {_quote(marker)}")
        else:
            start = f"TEXT? ({start})?"
    field = "tools" if answer is None else "tools or response_format"
    return Grammar("\n".join([f"start: {start}", *lines]), field)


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
            raise _refusal(
                grammar.field, f"llguidance cannot read the tokenizer: {error}"
            ) from None
        if complaint := matcher.get_error() or " ".join(matcher.get_grammar_warnings()):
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
        """A grammar can turn out to be too complex only now, and would then end the text."""
        if self._matcher.is_error():
            raise _refusal(self._field, self._matcher.get_error())


def _json_rule(schema: Schema) -> str:
    return f"%json {json.dumps({**schema, 'x-guidance': _JSON_OPTIONS})}"


def _quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _refusal(field: str, reason: str) -> BadRequest:
    reason = re.sub(r"^at \d+\(\d+\): ", "", reason.strip().partition("\n")[0])
    return BadRequest(f"{field} cannot be enforced: {reason:.500}", param=field.split()[0])
