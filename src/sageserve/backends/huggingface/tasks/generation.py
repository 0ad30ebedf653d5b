"""What the tasks that generate text have in common, and the one with an encoder."""

import contextlib
import dataclasses
import random
import time
from collections.abc import Mapping
from typing import Any

import torch

from sageserve.backends.huggingface.generation.jobs import GenerationJob
from sageserve.backends.huggingface.generation.meter import Meter
from sageserve.backends.huggingface.generation.shared_steps import SharedSteps
from sageserve.backends.huggingface.generation.text import before_stop
from sageserve.backends.huggingface.lock import checkpoint
from sageserve.backends.huggingface.tasks import parameters as types
from sageserve.backends.huggingface.tasks.decoding import SEED, STOPS, Decoding, StopTexts, as_list
from sageserve.backends.huggingface.tasks.interface import (
    EXAMPLE_TEXT,
    Answer,
    CheckedInput,
    Parameters,
    Task,
    text_of,
)
from sageserve.backends.huggingface.tasks.limits import Budget
from sageserve.backends.huggingface.tasks.parameters import FLAG, ParameterType
from sageserve.backends.huggingface.tasks.tokens import ASK_TO_TRUNCATE, truncates
from sageserve.config.settings import Settings
from sageserve.errors import BadRequest
from sageserve.protocol.messages import Usage

_OWN_PARAMETERS = ("stop", "seed", "details")  # No pipeline knows these.
_SHORT = {"max_new_tokens": 8, "min_length": 0}


class Generation(Task):
    """A task that generates for each input by itself, through `job_for` or else `generate`."""

    can_stream = is_slow = True
    steps: SharedSteps | None = None  # Set if the model's sequences can share their steps.

    def __init__(self, name: str, pipeline: Any, settings: Settings) -> None:
        super().__init__(name, pipeline, settings)
        self.decoding = Decoding(pipeline, settings)
        self.can_pause = not keeps_cache_on_model(pipeline, self.decoding.defaults)

    def declare_parameters(self) -> Mapping[str, ParameterType]:
        return self.decoding.declare_parameters() | {
            "truncation": types.TRUNCATION,
            "return_text": FLAG,
            "return_tensors": FLAG,
            "clean_up_tokenization_spaces": FLAG,
            "stop": STOPS,
            "seed": SEED,
        }

    def example(self) -> dict[str, Any] | None:
        return {"inputs": EXAMPLE_TEXT, "parameters": _SHORT}

    def resolve(self, parameters: Parameters) -> Parameters:
        if "stop" in parameters:
            parameters["stop"] = as_list(parameters["stop"])
        return self.decoding.resolve(parameters)

    def job_for(self, item: CheckedInput, is_served: bool) -> GenerationJob | None:
        """Return the job for an input, or None if `generate` is to call the pipeline for it.

        An input that is not served is a trial, or comes from a script's own call. It must not start
        the thread of the shared steps, since workers may yet be forked from this process.
        """
        return None

    def generate(self, item: CheckedInput, meter: Meter, extra: Parameters) -> Answer:
        """Answer an input with transformers' own loop, which gets the `extra` options."""
        from transformers import LogitsProcessorList, StoppingCriteriaList

        parameters, start = item.parameters, self._tokens_before(item)
        steps = _StepCounter(self.decoding.room(start), meter)
        criteria = [steps, *parameters.get("stopping_criteria", ())]
        if stops := parameters.get("stop"):
            criteria.append(StopTexts(self.pipeline.tokenizer, stops, start))
        extra = extra | {"stopping_criteria": StoppingCriteriaList(criteria)}
        with contextlib.ExitStack() as stack:
            stack.callback(meter.end, steps)
            if "seed" in parameters:
                processors = [*parameters.get("logits_processor", ()), _Seeding(parameters["seed"])]
                extra["logits_processor"] = LogitsProcessorList(processors)
                stack.callback(torch.seed)  # Later requests must not go on from that seed.
            results = self._cut_at_stops(item, self._call_pipeline(item, extra))
        usage = self.usage(item) + Usage(generated_tokens=steps.count * len(results))
        return Answer(results, usage)

    def _tokens_before(self, item: CheckedInput) -> int:
        """Return how many tokens of a generated sequence come before the new ones."""
        raise NotImplementedError

    def _call_pipeline(self, item: CheckedInput, extra: Parameters) -> list[dict[str, Any]]:
        return list(self.pipeline(item.value, **for_pipeline(item.parameters) | extra))

    def _cut_at_stops(self, item: CheckedInput, results: list[Any]) -> list[Any]:
        """Cut the pipeline's texts before their stop strings."""
        stops = item.parameters.get("stop", ())
        return [
            {k: before_stop(v, stops) if isinstance(v, str) else v for k, v in result.items()}
            for result in results
        ]


class TextToText(Generation):
    """Summarises, translates or otherwise rewrites a text, with an encoder and a decoder."""

    def declare_parameters(self) -> Mapping[str, ParameterType]:
        languages = dict.fromkeys(("src_lang", "tgt_lang"), types.text(100))
        return {**super().declare_parameters(), **(languages if self._translates else {})}

    def example(self) -> dict[str, Any] | None:
        return None if None in self._languages({}) else super().example()

    def resolve(self, parameters: Parameters) -> Parameters:
        # The decoder's first token counts towards `max_length` and the positions.
        return self.decoding.with_length(super().resolve(parameters), 1)

    def check(self, value: Any, parameters: Parameters, budget: Budget) -> CheckedInput:
        pipeline, counter = self.pipeline, self.counter
        self._check_languages(parameters)
        short = counter.shorten(text_of(value))
        own = pipeline._sanitize_parameters(**for_pipeline(parameters))[0]
        options = pipeline._preprocess_params | own
        ids = pipeline.preprocess(short, **options)["input_ids"][0].tolist()
        if len(ids) > counter.limit.tokens:
            raise counter.refusal([value], len(ids), ASK_TO_TRUNCATE)
        counter.check_row({"input_ids": ids})
        is_cut = truncates(options) and len(counter.ids(short)) > len(ids)
        return CheckedInput(short, parameters, len(ids), is_cut=is_cut)

    def join(self, answers: list[Any], inputs: Any, parameters: Parameters, is_list: bool) -> Any:
        if is_list and all(len(each) == 1 for each in answers):
            return [each[0] for each in answers]
        return super().join(answers, inputs, parameters, is_list)

    def _tokens_before(self, item: CheckedInput) -> int:
        return 1

    @property
    def _translates(self) -> bool:
        return str(self.name).startswith("translation")

    def _languages(self, parameters: Parameters) -> list[str | None]:
        """Return the source and the target language, if this is a model of many languages."""
        if not (self._translates and hasattr(self.pipeline.tokenizer, "_build_translation_inputs")):
            return []
        named = dict(zip(("src_lang", "tgt_lang"), str(self.name).split("_")[1::2], strict=False))
        return list(map((named | self.defaults | parameters).get, ("src_lang", "tgt_lang")))

    def _check_languages(self, parameters: Parameters) -> None:
        tokenizer = self.pipeline.tokenizer
        for code in self._languages(parameters):
            if code is None:
                raise BadRequest('Name the languages: "parameters": {"src_lang", "tgt_lang"}.')
            is_listed = code in getattr(tokenizer, "lang_code_to_id", ())
            if not is_listed and tokenizer.convert_tokens_to_ids(code) == tokenizer.unk_token_id:
                raise BadRequest(f"The model has no language {code!r}. See its card for the codes.")


@dataclasses.dataclass(eq=False)
class _StepCounter:
    """A stopping criterion that counts new tokens, and holds a model's own default to the limit."""

    limit: int
    meter: Meter
    count: int = 0
    _start: int | None = None

    def __call__(self, tokens: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
        checkpoint()  # A compiled model skips the one before each of its calls.
        self.meter.count_token(self, time.monotonic())
        if self._start is None:
            self._start = tokens.shape[1] - 1
        self.count = tokens.shape[1] - self._start
        return torch.full((len(tokens),), self.count >= self.limit, device=tokens.device)


class _Seeding:
    """A logits processor that seeds torch just before each draw, since `generate` takes no seed."""

    def __init__(self, seed: int) -> None:
        self._random = random.Random(seed)

    def __call__(self, tokens: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        torch.manual_seed(self._random.getrandbits(63))
        return scores


def for_pipeline(parameters: Parameters) -> Parameters:
    """Leave out the parameters that are sageserve's own."""
    return {name: value for name, value in parameters.items() if name not in _OWN_PARAMETERS}


def keeps_cache_on_model(pipeline: Any, defaults: Mapping[str, Any]) -> bool:
    """Whether the model may hold the cache, which another call between tokens would overwrite."""
    return bool(defaults.get("cache_implementation") or getattr(pipeline.model, "_is_stateful", 0))
