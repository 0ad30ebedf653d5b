"""The tasks that answer from the tokens of a text, and run through their pipelines."""

import math
from collections.abc import Mapping
from typing import Any

from sageserve.backends.huggingface.encoding.proof import padding_objection
from sageserve.backends.huggingface.tasks import parameters as types
from sageserve.backends.huggingface.tasks.interface import (
    EXAMPLE_TEXT,
    CheckedInput,
    Leeway,
    Parameters,
    Task,
    text_of,
)
from sageserve.backends.huggingface.tasks.limits import (
    BYTES_PER_NUMBER,
    Budget,
    OverLimit,
)
from sageserve.backends.huggingface.tasks.parameters import (
    FLAG,
    TEXT,
    TOKENIZING,
    ParameterType,
    integer,
)
from sageserve.errors import BadRequest

_MAX_ANSWERS = 1000
_USUAL_QUESTION = 16  # A question has about this many tokens.


class SingleTextTask(Task):
    """A task whose input is one text, and whose pipeline hands options to its tokenizer."""

    def count(self, value: Any, parameters: Parameters, options: Parameters) -> CheckedInput:
        """Make the item for a text, counted under these options of the tokenizer."""
        options = {name: options[name] for name in TOKENIZING if name in options}
        counted = self.counter.count([text_of(value)], options)
        # Without its mask or with padding on its left, a text would see the padding.
        is_unusual = not options.get("return_attention_mask", True) or "padding_side" in options
        (text,) = counted.texts
        return CheckedInput(text, parameters, counted.tokens, 1, counted.is_cut, is_unusual)


class FillMask(SingleTextTask):
    """Proposes words for the masks in a text."""

    def prove_grouping(self, leeway: Leeway) -> None:
        self.ungroupable_reason = padding_objection(self.pipeline)

    def declare_parameters(self) -> Mapping[str, ParameterType]:
        size = self.counter.vocabulary_size
        return {
            "top_k": integer(1, size),
            "targets": types.either(TEXT, types.list_of(types.text(100), size, 1)),
            "truncation": types.TRUNCATION,
            "tokenizer_kwargs": types.nested("tokenizer_kwargs", TOKENIZING),
        }

    def example(self) -> dict[str, Any]:
        return {"inputs": f"Paris is the {self.pipeline.tokenizer.mask_token} of France."}

    def resolve(self, parameters: Parameters) -> Parameters:
        return _tokenizer_options_under("tokenizer_kwargs", parameters)

    def check(self, value: Any, parameters: Parameters, budget: Budget) -> CheckedInput:
        options = parameters.get("tokenizer_kwargs", self.defaults)
        item = self.count(value, parameters, options)
        tokenizer = self.pipeline.tokenizer
        options = {name: options[name] for name in TOKENIZING if name in options}
        masks = self.counter.ids(item.value, **options).count(tokenizer.mask_token_id)
        if not masks:
            text = "What is left of the text after truncation" if item.is_cut else "The text"
            raise BadRequest(f"{text} has no {tokenizer.mask_token} for the model to fill.")
        if top_k := parameters.get("top_k"):  # Each proposal repeats the whole text.
            budget.add_inputs(masks * top_k - 1, "proposals, counting top_k for each mask")
        budget.add_reply(masks * (top_k or 1) * item.tokens)
        return item

    def join(self, answers: list[Any], inputs: Any, parameters: Parameters, is_list: bool) -> Any:
        return answers[0] if len(answers) == 1 else answers


class FeatureExtraction(SingleTextTask):
    """Gives a vector for each token."""

    def declare_parameters(self) -> Mapping[str, ParameterType]:
        return {
            "tokenize_kwargs": types.nested("tokenize_kwargs", TOKENIZING),
            "return_tensors": types.either(FLAG, types.word("pt")),
            **TOKENIZING,
        }

    def resolve(self, parameters: Parameters) -> Parameters:
        return _tokenizer_options_under("tokenize_kwargs", parameters)

    def check(self, value: Any, parameters: Parameters, budget: Budget) -> CheckedInput:
        options = self.defaults | parameters.get("tokenize_kwargs", {})
        item = self.count(value, parameters, options)
        width = getattr(self.pipeline.model.config, "hidden_size", 1)
        budget.add_reply(item.tokens * width * BYTES_PER_NUMBER)
        return item


class ExtractiveAnswering(Task):
    """Finds the answer to a question in a context, which the pipeline reads in windows."""

    parts = ("question", "context")

    def prove_grouping(self, leeway: Leeway) -> None:
        self.ungroupable_reason = padding_objection(self.pipeline)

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
        question, context = map((value if isinstance(value, dict) else {}).get, self.parts)
        if not (_is_filled(question) and _is_filled(context)):
            raise BadRequest('Each input must be like {"question": "...", "context": "..."}.')
        counter = self.counter
        length, overlap = self._windowing(parameters)
        asked = counter.count([str(question), "-"], {}, "Shorten the question").tokens - 1

        # The length of a long context is estimated from its beginning.
        sample = counter.shorten(str(context), "right")
        ids = counter.ids(sample, add_special_tokens=False)
        counter.check_ids(ids)
        tokens = len(ids) * len(str(context)) // len(sample)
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
        """Return the tokens in a window, and how many of them the next one repeats."""
        options = self.defaults | parameters
        length = options.get("max_seq_len") or min(self.pipeline.tokenizer.model_max_length, 384)
        return length, options.get("doc_stride", min(length // 2, 128))


def _is_filled(text: Any) -> bool:
    return isinstance(text, str) and bool(text) and not text.isspace()


def _tokenizer_options_under(key: str, parameters: Parameters) -> Parameters:
    """Move the tokenizer's options under the key at which a pipeline looks for them."""
    if flat := {name: parameters.pop(name) for name in TOKENIZING if name in parameters}:
        parameters[key] = flat | parameters.get(key, {})
    return parameters
