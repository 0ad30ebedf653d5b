"""Checks a prompt or a chat that has come in one of OpenAI's formats, and makes its job."""

import functools
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

from sageserve.backends.huggingface.generation.chat_template import Chat, ChatTemplate
from sageserve.backends.huggingface.generation.grammar import Grammar, GrammarCompiler
from sageserve.backends.huggingface.generation.jobs import GenerationJob
from sageserve.backends.huggingface.generation.plan import Plan, one_sequence, plan_of
from sageserve.backends.huggingface.generation.sampling import Constraint, Penalties, draw_seed
from sageserve.backends.huggingface.generation.text import Detokenizer, Vocabulary
from sageserve.backends.huggingface.tasks.decoding import Decoding
from sageserve.backends.huggingface.tasks.interface import prefixing_refusals, refuse_half_character
from sageserve.backends.huggingface.tasks.limits import Budget, OverLimit
from sageserve.backends.huggingface.tasks.tokens import TokenCounter
from sageserve.errors import BadRequest

_COMPLETION_TOKENS = 16  # This is OpenAI's default for a prompt. A chat has none.
_BYTES_PER_LOGPROB = 30  # No format of replies has fewer.


@dataclass(frozen=True)
class Completion:
    """One input in OpenAI's terms, with all that its request says about it."""

    prompt: str | list[int] | Chat
    max_tokens: int | None
    max_tokens_field: str
    count: int
    seed: int | None
    sampling: Mapping[str, Any]  # These are parameters of transformers' `generate`.
    stops: Collection[str]
    top_logprobs: int | None  # With a number, each token has its logprob and so many others.
    logit_bias: Mapping[int, float]
    frequency_penalty: float
    presence_penalty: float
    grammar: Grammar | None = None
    shown_tokens: Collection[int] = ()  # These special tokens are a part of the text.


class Completer:
    """Makes jobs that go to the model itself, without the defaults of transformers' pipeline."""

    def __init__(
        self,
        pipeline: Any,
        counter: TokenCounter,
        decoding: Decoding,
        tokenize: Callable[[str], list[int]],
    ) -> None:
        """`tokenize` reads a prompt as the pipeline does."""
        self._model = model = pipeline.model
        self._counter = counter
        self._decoding = decoding
        self._tokenize = tokenize
        self._tokenizer = tokenizer = pipeline.tokenizer
        self.vocabulary = Vocabulary(tokenizer)
        # A fine-tuned chat model often ends its turn with a token that only its tokenizer names.
        ends = model.generation_config.eos_token_id
        self._end_tokens = {*(ends if isinstance(ends, list) else [ends]), tokenizer.eos_token_id}
        self._end_tokens.discard(None)
        self._compiler = GrammarCompiler(tokenizer, decoding.vocabulary_size, self._end_tokens)

    @functools.cached_property
    def template(self) -> ChatTemplate:
        """The model's chat template, which it must have."""
        return ChatTemplate(self._tokenizer)

    def job_for(self, completion: Completion, budget: Budget) -> GenerationJob:
        """Raise `BadRequest` if the model cannot take the input. The answer is the choices."""
        plan = self._plan(completion, self._prompt_ids(completion.prompt))
        if (top_logprobs := completion.top_logprobs) is not None:
            tokens = plan.sequences * (plan.max_length - len(plan.prompt))
            cause = f"logprobs are asked for up to {tokens} tokens, by n and max_tokens. "
            with prefixing_refusals(cause):
                budget.add_reply(tokens * (top_logprobs + 1) * _BYTES_PER_LOGPROB)
        grammar = completion.grammar and self._compiler.compile(completion.grammar)

        def make_constraints() -> list[Constraint]:
            given = completion.logit_bias, completion.frequency_penalty, completion.presence_penalty
            constraints: list[Constraint] = [Penalties(*given)] if any(given) else []
            return [*constraints, grammar.copy()] if grammar else constraints

        # A reply in a chat is a text of its own, which has no space before its first word.
        continued = [] if isinstance(completion.prompt, Chat) else plan.prompt
        shown = [*completion.shown_tokens, *self.vocabulary.special_in(completion.stops)]
        return GenerationJob(
            plan,
            draw_seed() if completion.seed is None else completion.seed,
            completion.stops,
            functools.partial(Detokenizer, self.vocabulary, continued, shown),
            answer=list,
            make_constraints=make_constraints,
            top_logprobs=top_logprobs,
        )

    def chat_ids(self, chat: Chat) -> list[int]:
        """Tokenise a chat, or raise `BadRequest` if the model cannot take it."""
        text = self.template.render(chat)
        refuse_half_character(text, "The chat")
        return self._checked_ids(chat, text, functools.partial(self.template.encode, chat))

    def _prompt_ids(self, prompt: str | list[int] | Chat) -> list[int]:
        if isinstance(prompt, list):
            self._check_length(len(prompt), len(prompt), prompt)
            return prompt
        if isinstance(prompt, str):
            return self._checked_ids(prompt, prompt, self._tokenize)
        ids = self.chat_ids(prompt)
        if (index := self.template.left_out(prompt)) is not None:
            raise BadRequest(
                f"The model's chat template would leave out messages[{index}]. Put its text into "
                "a message of the user.",
                param=f"messages[{index}]",
            )
        return ids

    def _checked_ids(
        self, prompt: str | Chat, text: str, encode: Callable[[str], list[int]]
    ) -> list[int]:
        """Tokenise a text, unless a part of it shows that it is far too long."""
        counter = self._counter
        if len(counter.shorten(text)) < len(text):
            self._check_length(counter.limit.tokens + 1, counter.whole_count([text]), prompt)
        ids = encode(text)
        self._check_length(len(ids), len(ids), prompt)
        counter.check_ids(ids)
        return ids

    def _check_length(self, at_least: int, count: object, prompt: object) -> None:
        """Refuse a prompt that is over the limit, or that leaves no room for a new token."""
        is_chat = isinstance(prompt, Chat)
        advice = "Send fewer or shorter messages" if is_chat else "Shorten it"
        if at_least > self._counter.limit.tokens:
            refusal = self._counter.limit.refusal(count, advice)
        elif self._decoding.room(at_least) < 1:
            refusal = self._decoding.no_room(count, advice)
        else:
            return
        raise too_long(refusal, "messages" if is_chat else "prompt")

    def _plan(self, completion: Completion, ids: list[int]) -> Plan:
        if not ids and self._model.generation_config.bos_token_id is None:
            reason = "The prompt is empty, and this model has no token to begin with. Send a text."
            raise BadRequest(reason, param="prompt")
        options = one_sequence(self._model, ids) | dict(completion.sampling)
        options["max_new_tokens"] = self._new_tokens(completion, max(len(ids), 1))
        options["guidance_scale"] = None  # It would call the model from within a step.
        if completion.grammar:  # At its end, it allows nothing but an end token.
            options |= {"min_new_tokens": None, "min_length": 0}
        if self._end_tokens:
            options["eos_token_id"] = sorted(self._end_tokens)
        plan = plan_of(functools.partial(self._model.generate, **options))
        return plan._replace(sequences=completion.count)

    def _new_tokens(self, completion: Completion, prompt_tokens: int) -> int:
        """Return the length that is asked for, or else the model's default as far as it fits."""
        decoding, config = self._decoding, self._model.generation_config
        if asked := completion.max_tokens:
            field = completion.max_tokens_field
            if refusal := decoding.length_refusal(field, asked, prompt_tokens):
                if asked <= decoding.positions < prompt_tokens + asked:
                    raise too_long(refusal, field, " for so long an answer")
                raise OverLimit(str(refusal), param=field)
            return asked
        room = decoding.room(prompt_tokens)
        left = (config.to_diff_dict().get("max_length") or 0) - prompt_tokens
        usual = room if isinstance(completion.prompt, Chat) else _COMPLETION_TOKENS
        return int(min(config.max_new_tokens or max(left, 0) or usual, room))


def too_long(refusal: OverLimit, field: str, purpose: str = "") -> OverLimit:
    """Add the words and the code by which agents know that they must shorten their history."""
    message = f"The prompt is too long{purpose}. {refusal}"
    return OverLimit(message, param=field, code="context_length_exceeded")
