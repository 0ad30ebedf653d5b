"""The task text-generation, which continues a prompt or a chat with a causal language model."""

import functools
import inspect
import math
from collections.abc import Mapping
from typing import Any

import torch

from sageserve.backends.huggingface.attention import CannotPack
from sageserve.backends.huggingface.generation.allocator import CacheBudget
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
        tokenize = functools.partial(self._tokenize, parameters=_UNCUT)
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
        if is_chat(value):  # Cutting off a chat's end would lose its question.
            parameters = parameters | {"truncation": False}
        options = self.defaults | parameters
        keeps_end = options.get("handle_long_generation") == "hole"
        advice = "Send fewer or shorter messages" if is_chat(value) else ASK_TO_TRUNCATE
        text = self._render(value, options) if is_chat(value) else text_of(value)
        short = self.counter.shorten(text, "left" if keeps_end else None)
        if len(short) < len(text) and (is_chat(value) or not (keeps_end or truncates(options))):
            raise self.counter.refusal([text], 0, advice)
        prompt = value if is_chat(value) else short

        ids = uncut = self._tokenize(prompt, parameters | _UNCUT)
        cutting: Parameters = {}
        if keeps_end or truncates(options):
            parameters = self._with_default_length(parameters)
            if truncates(options) and len(uncut) > (kept := self._kept_tokens(parameters)):
                cutting["max_length"] = kept  # Here the pipeline hands it to the tokenizer.
            ids = self._tokenize(prompt, parameters | cutting)
        if len(ids) > self.counter.limit.tokens:
            raise self.counter.refusal([text], len(ids), advice)
        if self.decoding.room(len(ids)) < 1:
            raise self.decoding.no_room(len(ids), advice)
        self.counter.check_ids(ids)
        parameters = self.decoding.with_length(parameters, max(len(ids), 1)) | cutting
        is_cut = len(ids) < len(uncut)
        return CheckedInput(prompt, parameters, len(ids), is_cut=is_cut, original=value)

    def job_for(self, item: CheckedInput, is_served: bool) -> GenerationJob | None:
        if isinstance(item.value, GenerationJob):
            return item.value
        given = item.parameters
        is_wanted = (self.steps and is_served) or "seed" in given or given.get("details")
        if not (is_wanted and can_plan()):
            return None
        inputs = self._preprocess(item.value, given)
        _, options, last_options = self.pipeline._sanitize_parameters(**for_pipeline(given))
        options = self.pipeline._forward_params | options
        plan = plan_of(functools.partial(self.pipeline.forward, dict(inputs), **options))
        if plan.unsupported_reason:
            self._explain(plan.unsupported_reason, given)
            return None
        plan = plan._replace(max_length=min(plan.max_length, len(plan.prompt) + self._room(item)))
        seed = given["seed"] if "seed" in given else draw_seed()

        def answer(choices: list[GeneratedChoice]) -> Any:
            ids = inputs["input_ids"] if inputs["input_ids"].numel() else None
            outputs = {"input_ids": ids, "prompt_text": inputs["prompt_text"]}
            outputs["generated_sequence"] = _as_generated(plan, choices)
            options = self.pipeline._postprocess_params | last_options
            results = self.finish(item, self.pipeline.postprocess(outputs, **options))
            if given.get("details"):
                for index, choice in enumerate(choices):
                    results[index]["details"] = self._details(choice, seed + index, plan)
            return results

        stops, vocabulary = given.get("stop", ()), self.completer.vocabulary
        detokenizer = functools.partial(Detokenizer, vocabulary, (), vocabulary.special_in(stops))
        top_logprobs = 0 if given.get("details") else None
        return GenerationJob(plan, seed, stops, detokenizer, answer, top_logprobs=top_logprobs)

    def finish(self, item: CheckedInput, results: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Cut each new text before its stop string, and echo the whole of a shortened prompt."""
        stops = item.parameters.get("stop", ())
        echoes = (self.defaults | item.parameters).get("return_full_text", True)
        for result in results:
            text = result.get("generated_text")
            if isinstance(text, list) and isinstance(content := text[-1].get("content"), str):
                old = item.value[-1]["content"] if len(text) == len(item.value) else ""
                text[-1]["content"] = old + before_stop(content[len(old) :], stops)
            elif isinstance(text, str) and echoes and text.startswith(item.value):
                result["generated_text"] = item.original + before_stop(
                    text[len(item.value) :], stops
                )
            elif isinstance(text, str):
                result["generated_text"] = before_stop(text, stops)
        return results

    def _explain(self, unsupported_reason: str, given: Parameters) -> None:
        """Say once why such inputs go to `generate`, or refuse one that needs our sequences."""
        if given.get("details"):
            raise BadRequest(
                f"details cannot be given with {unsupported_reason}. Leave one of them out."
            )
        if self.steps and self._notices.allow(unsupported_reason):
            log.info(
                "Requests with %s run one by one, outside the shared steps.", unsupported_reason
            )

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

    def _room(self, item: CheckedInput) -> int:
        return self.decoding.room(item.tokens)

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

    def _render(self, chat: list[Any], options: Parameters) -> str:
        """Write a chat as the text that is to be tokenised, to learn whether it is far too long."""
        if not self.pipeline.tokenizer.chat_template:
            raise BadRequest('This model has no chat template. Send a text under "inputs".')
        if len(chat) > self.counter.limit.tokens:
            raise self.counter.limit.refusal(f"over {len(chat)}", "Send fewer messages")
        extras = {name: options[name] for name in ("tools", "documents") if name in options}
        try:
            return str(self.pipeline.tokenizer.apply_chat_template(chat, tokenize=False, **extras))
        except Exception as error:  # A template may raise anything for a chat that it cannot write.
            raise BadRequest(
                f"The model's chat template cannot write these messages: {error!s:.300}. "
                'Each needs a "role" and, for most models, a text as its "content".'
            ) from None

    def _tokenize(self, prompt: Any, parameters: Parameters) -> list[int]:
        return list(self._preprocess(prompt, parameters)["input_ids"][0].tolist())

    def _preprocess(self, prompt: Any, parameters: Parameters) -> Any:
        """Tokenise through the pipeline, whose rules for prefixes and chats vary by version."""
        from transformers.pipelines.text_generation import Chat

        pipeline, parameters = self.pipeline, for_pipeline(parameters)
        options = pipeline._preprocess_params | pipeline._sanitize_parameters(**parameters)[0]
        options |= {name: parameters[name] for name in _UNCUT if name in parameters}
        return pipeline.preprocess(Chat(prompt) if is_chat(prompt) else prompt, **options)


def _as_generated(plan: Plan, choices: list[GeneratedChoice]) -> torch.Tensor:
    """Write sequences as the pipeline's last step gets them from `generate`."""
    longest = max(len(choice.tokens) for choice in choices)
    rows = [[token.id for token in choice.tokens] for choice in choices]
    return torch.tensor(
        [[plan.prompt + row + [plan.padding] * (longest - len(row)) for row in rows]]
    )


def is_chat(value: Any) -> bool:
    return (
        isinstance(value, list)
        and bool(value)
        and isinstance(value[0], dict)
        and "role" in value[0]
    )
