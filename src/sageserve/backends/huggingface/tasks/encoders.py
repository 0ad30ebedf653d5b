"""The tasks that read each text once, with an encoder."""

import inspect
import math
from collections.abc import Mapping
from typing import Any

from sageserve.backends.huggingface.tasks import parameters as types
from sageserve.backends.huggingface.tasks.interface import (
    EXAMPLE_TEXT,
    Answer,
    CheckedInput,
    Parameters,
    Task,
    text_of,
)
from sageserve.backends.huggingface.tasks.limits import Budget, OverLimit, TokenLimit, token_limit
from sageserve.backends.huggingface.tasks.parameters import (
    FLAG,
    TEXT,
    TOKENIZING,
    ParameterType,
    integer,
)
from sageserve.backends.huggingface.tasks.tokens import ASK_TO_TRUNCATE, TokenCounter, truncates
from sageserve.config.settings import Settings
from sageserve.errors import BadRequest

_BYTES_PER_NUMBER = 4  # No format of replies has fewer.
_MAX_LABELS = 1_000_000  # SAGESERVE_MAX_INPUTS is usually lower.
_MAX_BATCHED_LABELS = 64
_MAX_ANSWERS = 1000
_USUAL_QUESTION = 16  # A question has about this many tokens.


class EncoderTask(Task):
    """A task whose input is a text or a pair, and whose pipeline hands options to its tokenizer."""

    def count(self, texts: list[str], parameters: Parameters, options: Parameters) -> CheckedInput:
        """Make the item for a text or a pair, counted under these options of the tokenizer."""
        options = {name: options[name] for name in TOKENIZING if name in options}
        model = self.pipeline.model
        if options.get("return_token_type_ids") and not getattr(model.config, "type_vocab_size", 0):
            raise BadRequest("This model has no token types. Leave out return_token_type_ids.")
        counted = self.counter.count(texts, options)
        # Without its mask or with padding on its left, a text would see the padding.
        is_unusual = not options.get("return_attention_mask", True) or "padding_side" in options
        short = counted.texts
        value = dict(zip(self.parts, short, strict=True)) if len(short) > 1 else short[0]
        return CheckedInput(value, parameters, counted.tokens, 1, counted.is_cut, is_unusual)


class TextClassification(EncoderTask):
    """Labels a text, or a pair of texts."""

    parts = ("text", "text_pair")

    def declare_parameters(self) -> Mapping[str, ParameterType]:
        return {
            "top_k": integer(0)._replace(takes_null=True),
            "function_to_apply": types.ACTIVATION,
            "return_all_scores": FLAG,
            **TOKENIZING,
        }

    def __init__(self, name: str, pipeline: Any, settings: Settings) -> None:
        super().__init__(name, pipeline, settings)
        config = pipeline.model.config
        # transformers 5 has dropped `return_all_scores`, and would hand it to the tokenizer.
        named = inspect.signature(pipeline._sanitize_parameters).parameters
        self._bridges_all_scores = "return_all_scores" not in named
        self._all_scores = self.defaults.get(
            "return_all_scores", getattr(config, "return_all_scores", False)
        )
        self._label_ids = {label: id for id, label in config.id2label.items()}

    def check(self, value: Any, parameters: Parameters, budget: Budget) -> CheckedInput:
        if isinstance(value, list) and len(value) == 1 and isinstance(value[0], list):
            value = dict(zip(self.parts, value[0], strict=True))  # Old callers send [[a, b]].
        if isinstance(value, dict) and "text" in value:
            given = self.parts if value.get("text_pair") is not None else self.parts[:1]
            texts = [text_of(value[name], name) for name in given]
        else:
            texts = [text_of(value)]
        return self.count(texts, parameters, self.defaults | parameters)

    def call(self, values: list[Any], parameters: Parameters, batch_size: int) -> list[Any]:
        if not self._bridges_all_scores:
            return super().call(values, parameters, batch_size)
        parameters = dict(parameters)
        if not parameters.pop("return_all_scores", self._all_scores) or "top_k" in parameters:
            return super().call(values, parameters, batch_size)
        results = super().call(values, parameters | {"top_k": None}, batch_size)
        return [sorted(each, key=lambda x: self._label_ids[x["label"]]) for each in results]

    def join(self, answers: list[Any], inputs: Any, parameters: Parameters, is_list: bool) -> Any:
        is_wrapped = isinstance(inputs, str) and "top_k" not in parameters
        return answers if is_list or is_wrapped else answers[0]


class ZeroShotClassification(Task):
    """Scores a text against each of the caller's labels, as a premise against a hypothesis."""

    def declare_parameters(self) -> Mapping[str, ParameterType]:
        return {
            "candidate_labels": types.labels(_MAX_LABELS),
            "hypothesis_template": types.TEMPLATE,
            "multi_label": FLAG,
            "multi_class": FLAG,
            "truncation": types.TRUNCATION,
            "padding": types.unused(types.PADDING),
        }

    def __init__(self, name: str, pipeline: Any, settings: Settings) -> None:
        super().__init__(name, pipeline, settings)
        limit = token_limit(pipeline.model, settings)
        if (length := pipeline.tokenizer.model_max_length) < limit.tokens:
            limit = TokenLimit(length, True)  # The pipeline always cuts a text to this length.
        self.counter = TokenCounter(pipeline.tokenizer, pipeline.model, limit)
        self._longest: tuple[Parameters | None, str] = None, ""

    def example(self) -> dict[str, Any]:
        return {"inputs": EXAMPLE_TEXT, "parameters": {"candidate_labels": ["travel", "cooking"]}}

    def resolve(self, parameters: Parameters) -> Parameters:
        if "multi_class" in parameters:  # This is the old name.
            parameters["multi_label"] = parameters.pop("multi_class")
        return parameters

    def count_rows(self, value: Any, parameters: Parameters) -> int:
        return len(self._labels(parameters)) or 1

    def check(self, value: Any, parameters: Parameters, budget: Budget) -> CheckedInput:
        if not self._labels(parameters):
            raise BadRequest('Name the labels: "parameters": {"candidate_labels": ["a", "b"]}.')
        if not text_of(value):
            raise BadRequest("The text is empty.")
        texts = [value, self._longest_hypothesis(parameters)]
        counted = self.counter.count(
            texts, {"truncation": "only_first"} if truncates(parameters) else {}
        )
        rows = self.count_rows(value, parameters)
        is_alone = rows > _MAX_BATCHED_LABELS
        text = counted.texts[0]
        return CheckedInput(text, parameters, counted.tokens, rows, counted.is_cut, is_alone, value)

    def run(self, items: list[CheckedInput], batch_size: int) -> list[Answer]:
        if (first := items[0]).runs_alone:
            answers = [Answer(self._run_label_by_label(first), self.usage(first))]
        else:
            answers = super().run(items, batch_size)
        for item, answer in zip(items, answers, strict=True):
            answer.value["sequence"] = item.original
        return answers

    def _labels(self, parameters: Parameters) -> Any:
        return parameters.get("candidate_labels") or self.defaults.get("candidate_labels") or []

    def _run_label_by_label(self, item: CheckedInput) -> Any:
        """Run the pipeline's own steps, without keeping BART's hidden states for every label."""
        pipeline, options = self.pipeline, self.defaults | item.parameters
        names = options.keys() & {"candidate_labels", "hypothesis_template"}
        pairing = {name: options[name] for name in names}
        outputs = [
            {name: output[name] for name in ("candidate_label", "sequence", "logits")}
            for output in map(pipeline.forward, pipeline.preprocess(item.value, **pairing))
        ]
        return pipeline.postprocess(outputs, options.get("multi_label", False))

    def _longest_hypothesis(self, parameters: Parameters) -> str:
        """Find the hypothesis with the most tokens, once for all the texts of a request."""
        if self._longest[0] is not parameters:
            options = self.defaults | parameters
            template = options.get("hypothesis_template", "This example is {}.")
            hypotheses = map(template.format, options["candidate_labels"])
            longest = max(hypotheses, key=lambda text: len(self.counter.ids(text)))
            self.counter.count(["-", longest], {}, "Shorten the labels")
            self._longest = parameters, longest
        return self._longest[1]


class FillMask(EncoderTask):
    """Proposes words for the masks in a text."""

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
        item = self.count([text_of(value)], parameters, options)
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


class FeatureExtraction(EncoderTask):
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
        item = self.count([text_of(value)], parameters, options)
        width = getattr(self.pipeline.model.config, "hidden_size", 1)
        budget.add_reply(item.tokens * width * _BYTES_PER_NUMBER)
        return item


class SentenceEmbedding(Task):
    """Gives one vector for a text. A long text is cut, as such a model is defined to do."""

    def declare_parameters(self) -> Mapping[str, ParameterType]:
        return {
            "prompt": TEXT,
            "prompt_name": TEXT,
            "normalize_embeddings": FLAG,
            "truncate_dim": integer(1),
            "truncation": types.TRUNCATION,
        }

    def __init__(self, name: str, pipeline: Any, settings: Settings) -> None:
        super().__init__(name, pipeline, settings)
        own = pipeline.max_length
        pipeline.shorten_to(settings.max_input_tokens or own)
        limit = TokenLimit(pipeline.max_length, is_models_own=pipeline.max_length == own)
        self.counter = TokenCounter(pipeline.tokenizer, pipeline.model, limit)
        self._width = 1  # The length of a whole vector, once one has been made.

    def check(self, value: Any, parameters: Parameters, budget: Budget) -> CheckedInput:
        prompt = self.pipeline.prompt_for(parameters.get("prompt"), parameters.get("prompt_name"))
        counter, short = self.counter, self.counter.shorten(text_of(value))
        ids = self.pipeline.token_ids(short, prompt)
        is_cut = len(ids) > counter.limit.tokens
        if is_cut and not truncates(parameters, default=counter.limit.is_models_own):
            raise counter.refusal([prompt + value], len(ids), ASK_TO_TRUNCATE)
        counter.check_ids(ids)
        width = min(self._width, parameters.get("truncate_dim", self._width))
        budget.add_reply(width * _BYTES_PER_NUMBER)
        return CheckedInput(short, parameters, min(len(ids), counter.limit.tokens), 1, is_cut)

    def call(self, values: list[Any], parameters: Parameters, batch_size: int) -> list[Any]:
        vectors = super().call(values, parameters, batch_size)
        self._width = max(self._width, len(vectors[0]))
        return vectors


class ExtractiveAnswering(Task):
    """Finds the answer to a question in a context, which the pipeline reads in windows."""

    parts = ("question", "context")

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
