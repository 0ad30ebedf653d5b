"""The task text-generation, which continues a prompt or a chat with a causal language model."""

import functools
import inspect
import math
import re
from collections.abc import Mapping
from typing import Any

import torch

from sageserve.backends.huggingface.attention import CannotPack
from sageserve.backends.huggingface.generation.allocator import CacheBudget
from sageserve.backends.huggingface.generation.chat_template import Chat
from sageserve.backends.huggingface.generation.choice import GeneratedChoice
from sageserve.backends.huggingface.generation.jobs import GenerationJob
from sageserve.backends.huggingface.generation.plan import Plan, can_plan, plan_of
from sageserve.backends.huggingface.generation.proof import proven_decoder
from sageserve.backends.huggingface.generation.sampling import draw_seed
from sageserve.backends.huggingface.generation.shared_steps import SharedSteps
from sageserve.backends.huggingface.generation.text import Detokenizer, before_stop
from sageserve.backends.huggingface.pipelines.base import DEFAULT_NEW_TOKENS
from sageserve.backends.huggingface.tasks import parameters as types
from sageserve.backends.huggingface.tasks.completion import Completer, Completion
from sageserve.backends.huggingface.tasks.generation import Generation, for_pipeline
from sageserve.backends.huggingface.tasks.interface import (
    CheckedInput,
    Parameters,
    SpeedupLimits,
    text_of,
)
from sageserve.backends.huggingface.tasks.limits import Budget
from sageserve.backends.huggingface.tasks.parameters import FLAG, ParameterType
from sageserve.backends.huggingface.tasks.tokens import ASK_TO_TRUNCATE, truncates
from sageserve.config.settings import MIB, Settings
from sageserve.errors import BadRequest
from sageserve.logs.loggers import Throttle, log

_UNCUT = {"truncation": False, "handle_long_generation": None}
_OBJECTS = types.list_of(types.where("an object", lambda value: isinstance(value, dict)), 1000)
_TOO_OLD = "it needs transformers 4.56 or later"


class TextGeneration(Generation):
    """Takes the toolkit's inputs, and those in OpenAI's formats as a `Completion`."""

    def __init__(self, name: str, pipeline: Any, settings: Settings) -> None:
        super().__init__(name, pipeline, settings)
        self.ungroupable_reason = "generations share their steps only with the direct engine"
        self._grouping: str | None = None
        self._notices = Throttle()

    @functools.cached_property
    def completer(self) -> Completer:
        tokenize = functools.partial(self._preprocess, parameters=_UNCUT)
        return Completer(self.pipeline, self.counter, self.decoding, tokenize)

    @property
    def grouping(self) -> str | None:
        return self._grouping

    def prove_grouping(self, limits: SpeedupLimits) -> None:
        model = self.pipeline.model
        try:
            if not can_plan():
                raise CannotPack(_TOO_OLD)
            if not limits.may_change_calls:
                raise CannotPack("its script can see its calls")
            decoder, layers = proven_decoder(model, self.pipeline.tokenizer, limits.room)
        except CannotPack as reason:
            self.ungroupable_reason = f"the model cannot share its steps: {reason}"
            self._grouping = f"no shared steps, because {reason}"
            return
        budget = CacheBudget(model.device, limits.memory, limits.workers)
        caches = f"{budget.limit // MIB} MiB for caches"
        self.steps = SharedSteps(decoder, budget)
        self._grouping = f"generations in shared steps, with {layers} and {caches}"

    def declare_parameters(self) -> Mapping[str, ParameterType]:
        declared = {
            **super().declare_parameters(),
            "details": FLAG if can_plan() else types.refused(_TOO_OLD),
            "best_of": types.refused("sequences are not ranked", neutral=1),
            "return_full_text": FLAG,
            "prefix": types.text(100_000),
            "handle_long_generation": types.word("hole"),
            "add_special_tokens": FLAG,
            "padding": types.unused(types.PADDING),
            "continue_final_message": FLAG,
            "guidance_scale": types.number(-100, 100),
        }
        template = {"enable_thinking": FLAG, "add_special_tokens": FLAG}
        newer = {
            "skip_special_tokens": FLAG,
            "tokenizer_encode_kwargs": types.nested("tokenizer_encode_kwargs", template),
            "tools": _OBJECTS,
            "documents": _OBJECTS,
        }
        named = inspect.signature(self.pipeline._sanitize_parameters).parameters
        too_old = types.refused("it needs a later version of transformers")
        return declared | {name: kind if name in named else too_old for name, kind in newer.items()}

    def is_list(self, inputs: Any, parameters: Parameters) -> bool:
        return isinstance(inputs, list) and not is_chat(inputs)

    def check(self, value: Any, parameters: Parameters, budget: Budget) -> CheckedInput:
        if isinstance(value, Completion):
            job = self.completer.job_for(value, budget)
            return CheckedInput(job, parameters, len(job.plan.prompt))
        if not is_chat(value) and self._may_cut(parameters):
            parameters = self._with_default_length(parameters)
        ids, is_cut = self._tokenize(value, parameters)
        self.decoding.with_length(parameters, max(len(ids), 1))  # This refuses too long a reply.
        row = {"input_ids": ids} if budget.may_keep(len(ids)) else None
        return CheckedInput(value, parameters, len(ids), is_cut=is_cut, row=row)

    def job_for(self, item: CheckedInput, is_served: bool) -> GenerationJob | None:
        if isinstance(item.value, GenerationJob):
            return item.value
        given = item.parameters
        is_wanted = (self.steps and is_served) or "seed" in given or given.get("details")
        if not (is_wanted and can_plan()):
            return None
        inputs, options, last_options = self._arguments_of_steps(item)
        plan = plan_of(functools.partial(self.pipeline.forward, dict(inputs), **options))
        if plan.unsupported_reason:
            self._explain(plan.unsupported_reason, given)
            return None
        longest = len(plan.prompt) + self.decoding.room(item.tokens)
        plan = plan._replace(max_length=min(plan.max_length, longest))
        seed = given["seed"] if "seed" in given else draw_seed()

        def answer(choices: list[GeneratedChoice]) -> Any:
            outputs = {
                "input_ids": inputs["input_ids"] if item.tokens else None,
                "prompt_text": inputs["prompt_text"],
                "generated_sequence": _as_generated(plan, choices),
            }
            results = self._cut_at_stops(item, self.pipeline.postprocess(outputs, **last_options))
            if given.get("details"):
                for index, choice in enumerate(choices):
                    results[index]["details"] = self._details(choice, seed + index, plan)
            return results

        stops, vocabulary = given.get("stop", ()), self.completer.vocabulary
        detokenizer = functools.partial(Detokenizer, vocabulary, (), vocabulary.special_in(stops))
        top_logprobs = 0 if given.get("details") else None
        return GenerationJob(plan, seed, stops, detokenizer, answer, top_logprobs=top_logprobs)

    def _tokens_before(self, item: CheckedInput) -> int:
        return item.tokens

    def _call_pipeline(self, item: CheckedInput, extra: Parameters) -> list[dict[str, Any]]:
        inputs, options, last_options = self._arguments_of_steps(item)
        outputs = self.pipeline.forward(inputs, **options | extra)
        return list(self.pipeline.postprocess(outputs, **last_options))

    def _cut_at_stops(self, item: CheckedInput, results: list[Any]) -> list[Any]:
        """Cut each new text before its stop string, and leave whole what repeats the prompt."""
        prompt, stops = item.value, item.parameters.get("stop", ())

        def cut(text: str, echo: str) -> str:
            return echo + before_stop(text[len(echo) :], stops)

        echoes = isinstance(prompt, str) and item.parameters.get("return_full_text", True)
        for result in results:
            text = result.get("generated_text")
            if isinstance(text, str):
                echo = prompt if echoes and text.startswith(prompt) else ""
                result["generated_text"] = cut(text, echo)
            elif isinstance(text, list) and isinstance(content := text[-1].get("content"), str):
                echo = prompt[-1]["content"] if len(text) == len(prompt) else ""
                text[-1]["content"] = cut(content, echo)
        return results

    def _arguments_of_steps(self, item: CheckedInput) -> tuple[Parameters, Parameters, Parameters]:
        """Return the inputs and options of the pipeline's `forward`, and its last step's options.

        Its first step is skipped, since `check` has made the tokens.
        """
        from transformers.pipelines.text_generation import Chat as PipelineChat

        pipeline, value = self.pipeline, item.value
        ids = item.row["input_ids"] if item.row else self._tokenize(value, item.parameters)[0]
        input_ids = torch.tensor([ids], dtype=torch.long)
        inputs = {
            "input_ids": input_ids,
            "attention_mask": torch.ones_like(input_ids),
            "prompt_text": PipelineChat(value) if is_chat(value) else value,
        }
        parameters = self.decoding.with_length(for_pipeline(item.parameters), max(len(ids), 1))
        _, forward, last = pipeline._sanitize_parameters(**parameters)
        return inputs, pipeline._forward_params | forward, pipeline._postprocess_params | last

    def _explain(self, reason: str, given: Parameters) -> None:
        """Say once why such inputs go to `generate`, or refuse one that needs our sequences."""
        if given.get("details"):
            raise BadRequest(f"details cannot be given with {reason}. Leave one of them out.")
        if self.steps and self._notices.allow(reason):
            log.info("Requests with %s run one by one, outside the shared steps.", reason)

    def _details(self, choice: GeneratedChoice, seed: int, plan: Plan) -> dict[str, Any]:
        """Describe a sequence as Text Generation Inference does."""
        vocabulary = self.completer.vocabulary
        return {
            "finish_reason": choice.finish_reason and choice.finish_reason.value,
            "generated_tokens": len(choice.tokens),
            "seed": seed if plan.samples else None,
            "prefill": [],
            "tokens": [
                {
                    "id": token.id,
                    "text": vocabulary.spelling(token.id).decode(errors="replace"),
                    "logprob": token.logprob,
                    "special": token.id in vocabulary.special,
                }
                for token in choice.tokens
            ],
        }

    def _tokenize(self, value: Any, parameters: Parameters) -> tuple[list[int], bool]:
        """Return an input's tokens and whether they are cut, or refuse it.

        A chat is never cut, since that would lose its instructions or its question.
        """
        options, counter = self.defaults | parameters, self.counter
        if is_chat(value):
            return self.completer.chat_ids(self._as_chat(value, options)), False
        keeps_end = options.get("handle_long_generation") == "hole"
        short = counter.shorten(text_of(value), "left" if keeps_end else None)
        if len(short) < len(value) and not self._may_cut(parameters):
            raise counter.refusal([value], 0, ASK_TO_TRUNCATE)
        ids = uncut = self._preprocess(short, parameters | _UNCUT)
        if truncates(options) and len(uncut) > (kept := self._kept_tokens(parameters)):
            # Here the pipeline hands `max_length` to the tokenizer.
            ids = self._preprocess(short, parameters | {"max_length": kept})
        elif keeps_end:
            ids = self._preprocess(short, parameters)
        if len(ids) > counter.limit.tokens:
            raise counter.refusal([value], len(ids), ASK_TO_TRUNCATE)
        if self.decoding.room(len(ids)) < 1:
            raise self.decoding.no_room(len(ids), ASK_TO_TRUNCATE)
        counter.check_ids(ids)
        return ids, len(ids) < len(uncut)

    def _may_cut(self, parameters: Parameters) -> bool:
        options = self.defaults | parameters
        return options.get("handle_long_generation") == "hole" or truncates(options)

    def _with_default_length(self, parameters: Parameters) -> Parameters:
        """Fix the number of new tokens, since it decides how much of a long prompt is kept."""
        if parameters.keys() & {"max_new_tokens", "max_length"}:
            return parameters
        usual = self.decoding.defaults.get("max_new_tokens") or DEFAULT_NEW_TOKENS
        limit = self.decoding.room(self.pipeline.tokenizer.model_max_length // 2)
        return parameters | {"max_new_tokens": min(usual, limit)}

    def _kept_tokens(self, parameters: Parameters) -> int:
        """Return the length to cut a prompt to. The pipeline would leave no room for new tokens."""
        longest = self.pipeline.tokenizer.model_max_length
        new_tokens = parameters.get("max_new_tokens")
        left = self.decoding.positions - (new_tokens or 1)
        asked = parameters.get("max_length", math.inf) - (0 if new_tokens else 1)
        return int(max(min(longest, left, asked), 1))

    def _as_chat(self, messages: list[Any], options: Parameters) -> Chat:
        """Check a chat under `inputs`, and give it the options that the pipeline would."""
        if not self.pipeline.tokenizer.chat_template:
            raise BadRequest('This model has no chat template. Send a text under "inputs".')
        if len(messages) > self.counter.limit.tokens:
            raise self.counter.limit.refusal(f"over {len(messages)}", "Send fewer messages")
        for message in messages:
            if not (isinstance(message, dict) and message.keys() >= {"role", "content"}):
                raise BadRequest(f'The message {message!r:.100} needs a "role" and a "content".')
            # A template writes the role beside its own markers, so a role could forge a turn.
            if not (isinstance(role := message["role"], str) and re.fullmatch(r"[\w-]+", role)):
                raise BadRequest(f'The role {role!r:.100} must be one word, such as "user".')
        last = messages[-1]
        if (continues := options.get("continue_final_message")) is None:
            continues = last["role"] == "assistant"
        # The pipeline adds the new text to that of the last message.
        is_extended = continues and options.get("return_full_text", True)
        if is_extended and not isinstance(last["content"], str):
            raise BadRequest('The last message is continued, so its "content" must be a text.')
        for_template = {
            "add_generation_prompt": not continues,
            "continue_final_message": continues,
            "documents": options.get("documents"),
            **(options.get("tokenizer_encode_kwargs") or {}),
        }
        return Chat(messages, options.get("tools"), for_template, has_raw_replies=True)

    def _preprocess(self, text: str, parameters: Parameters) -> list[int]:
        """Tokenise through the pipeline, whose rules for prefixes vary by version."""
        pipeline, parameters = self.pipeline, for_pipeline(parameters)
        options = pipeline._preprocess_params | pipeline._sanitize_parameters(**parameters)[0]
        options |= {name: parameters[name] for name in _UNCUT if name in parameters}
        options.pop("padding", None)  # A prompt runs by itself, with no mask.
        return list(pipeline.preprocess(text, **options)["input_ids"][0].tolist())


def _as_generated(plan: Plan, choices: list[GeneratedChoice]) -> torch.Tensor:
    """Write sequences as the pipeline's last step gets them from `generate`."""
    longest = max(len(choice.tokens) for choice in choices)
    rows = [[token.id for token in choice.tokens] for choice in choices]
    padded = [plan.prompt + row + [plan.padding] * (longest - len(row)) for row in rows]
    return torch.tensor([padded])


def is_chat(value: Any) -> bool:
    """Whether an input is a list of messages."""
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and "role" in first
