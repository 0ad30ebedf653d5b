"""Fill-mask and feature extraction, whose pipelines take one text and options for its tokenizer."""

from collections.abc import Mapping
from typing import Any

from sageserve.backends.huggingface.encoding.proof import unpaddable_reason
from sageserve.backends.huggingface.tasks import parameters as types
from sageserve.backends.huggingface.tasks.interface import (
    CheckedInput,
    Parameters,
    SpeedupLimits,
    Task,
    text_of,
)
from sageserve.backends.huggingface.tasks.limits import BYTES_PER_NUMBER, Budget
from sageserve.backends.huggingface.tasks.parameters import (
    FLAG,
    TEXT,
    TOKENIZING,
    ParameterType,
    integer,
)
from sageserve.errors import BadRequest


class SingleTextTask(Task):
    """A task whose input is one text, and whose pipeline hands options to its tokenizer."""

    def count(self, value: Any, parameters: Parameters, options: Parameters) -> CheckedInput:
        """Make the item for a text, counted under these options of the tokenizer."""
        options = {name: options[name] for name in TOKENIZING if name in options}
        tokenized = self.counter.count([text_of(value)], options)
        # Without its mask or with padding on its left, a text would see the padding.
        runs_alone = not options.get("return_attention_mask", True) or "padding_side" in options
        (text,) = tokenized.texts
        return CheckedInput(
            text, parameters, tokenized.tokens, is_cut=tokenized.is_cut, runs_alone=runs_alone
        )


class FillMask(SingleTextTask):
    """Proposes words for the masks in a text."""

    def prove_grouping(self, limits: SpeedupLimits) -> None:
        self.ungroupable_reason = unpaddable_reason(self.pipeline)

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


def _tokenizer_options_under(key: str, parameters: Parameters) -> Parameters:
    """Move the tokenizer's options under the key at which a pipeline looks for them."""
    if flat := {name: parameters.pop(name) for name in TOKENIZING if name in parameters}:
        parameters[key] = flat | parameters.get(key, {})
    return parameters
