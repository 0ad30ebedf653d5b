"""Extractive question answering, which reads a long context in windows."""

import math
from collections.abc import Mapping
from typing import Any

from sageserve.backends.huggingface.encoding.proof import unpaddable_reason
from sageserve.backends.huggingface.pipelines.base import window_sizes
from sageserve.backends.huggingface.tasks import parameters as types
from sageserve.backends.huggingface.tasks.interface import (
    EXAMPLE_TEXT,
    CheckedInput,
    Parameters,
    SpeedupLimits,
    Task,
    refuse_half_character,
)
from sageserve.backends.huggingface.tasks.limits import Budget, OverLimit
from sageserve.backends.huggingface.tasks.parameters import FLAG, ParameterType, integer
from sageserve.errors import BadRequest

_MAX_ANSWERS = 1000
_USUAL_QUESTION = 16  # A question has about this many tokens.


class ExtractiveAnswering(Task):
    """Finds the answer to a question in a context, which the pipeline reads in windows."""

    parts = ("question", "context")

    def prove_grouping(self, limits: SpeedupLimits) -> None:
        self.ungroupable_reason = unpaddable_reason(self.pipeline)

    def declare_parameters(self) -> Mapping[str, ParameterType]:
        return {
            "top_k": integer(1, _MAX_ANSWERS),
            "topk": integer(1, _MAX_ANSWERS),
            "max_answer_len": integer(1),
            "max_seq_len": integer(1),
            "doc_stride": integer(0),
            "max_question_len": integer(1),
            "handle_impossible_answer": FLAG,
            "align_to_words": FLAG,
            "padding": types.unused(types.PADDING),
            "truncation": types.unused(types.TRUNCATION),
        }

    def example(self) -> dict[str, Any]:
        return {"inputs": {"question": "Where is the bridge?", "context": EXAMPLE_TEXT}}

    def characters_read(self, characters: int, parameters: Parameters) -> float:
        length, overlap = self._windowing(parameters)
        return characters * length / max(length - overlap - _USUAL_QUESTION, 1)

    def check(self, value: Any, parameters: Parameters, budget: Budget) -> CheckedInput:
        fields = value if isinstance(value, dict) else {}
        question, context = fields.get("question", ""), fields.get("context", "")
        if not (_has_text(question) and _has_text(context)):
            raise BadRequest('Each input must be like {"question": "...", "context": "..."}.')
        refuse_half_character(question, "The question")
        refuse_half_character(context, "The context")
        counter = self.counter
        length, overlap = self._windowing(parameters)
        # The dash stands for the context, so that the count has all special tokens of a pair.
        asked = counter.count([question, "-"], {}, "Shorten the question").tokens - 1

        # The length of a long context is estimated from its beginning.
        sample = counter.shorten(context, "right")
        ids = counter.ids(sample, add_special_tokens=False)
        counter.check_ids(ids)
        tokens = len(ids) * len(context) // len(sample)
        windows, room = 1, length - asked
        if (longest := min(asked + tokens, length)) > counter.limit.tokens:
            raise counter.limit.refusal(longest, "Lower max_seq_len")
        if tokens > room:
            if room <= overlap:
                raise OverLimit(
                    f"The question's {asked} tokens leave no room for the context. Shorten it, "
                    "raise max_seq_len, or lower doc_stride."
                )
            windows = math.ceil((tokens - overlap) / (room - overlap))
            budget.add_inputs(windows - 1, "inputs, counting each window of a context")
        pair = {"question": question, "context": context}
        return CheckedInput(pair, parameters, longest, windows)

    def join(self, answers: list[Any], inputs: Any, parameters: Parameters, is_list: bool) -> Any:
        return answers[0] if len(answers) == 1 else answers

    def _windowing(self, parameters: Parameters) -> tuple[int, int]:
        options, tokenizer = self.defaults | parameters, self.pipeline.tokenizer
        return window_sizes(tokenizer, options.get("max_seq_len"), options.get("doc_stride"))


def _has_text(text: Any) -> bool:
    return isinstance(text, str) and bool(text) and not text.isspace()
