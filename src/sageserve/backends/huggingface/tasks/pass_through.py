"""The tasks that hand a request's inputs to their pipeline whole.

These are the rest of transformers' tasks, whose parameters a table declares, and a user's own
pipelines and functions, whose parameters only they know.
"""

import inspect
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from sageserve.backends.huggingface.media import takes_media
from sageserve.backends.huggingface.tasks import parameters as types
from sageserve.backends.huggingface.tasks.decoding import Decoding
from sageserve.backends.huggingface.tasks.generation import keeps_cache_on_model
from sageserve.backends.huggingface.tasks.interface import (
    EXAMPLE_TEXT,
    CheckedInput,
    Parameters,
    SpeedupLimits,
)
from sageserve.backends.huggingface.tasks.limits import Budget, token_limit
from sageserve.backends.huggingface.tasks.media_tasks import (
    LABELLING,
    LABELS,
    TIMEOUT,
    MediaTask,
)
from sageserve.backends.huggingface.tasks.parameters import (
    ANYTHING,
    FLAG,
    PROBABILITY,
    TEXT,
    ParameterType,
    integer,
    number,
)
from sageserve.config.settings import Settings
from sageserve.errors import BadRequest, ModelError

# With these keys a caller could run code of its own, start processes, or reserve any memory.
_FORBIDDEN = (
    "custom_generate",
    "trust_remote_code",
    "chat_template",
    "num_workers",
    "cache_implementation",
    "generation_config",
)
_STREAMING = ("text-generation", "text2text-generation", "summarization", "translation")
_TEXT_KEYS = ("text", "content", "question", "query", "prompt")
_TEXTS = types.either(TEXT, types.list_of(TEXT, 1000, 1))
_EXAMPLE_LABELS = {"candidate_labels": ["a bridge", "a cat"]}
_RANKING = {"top_k": integer(1)}
_PADDING = {"padding": types.PADDING, "truncation": types.TRUNCATION}
_CHAT_PARAMETERS = {
    "text": ANYTHING,
    "return_full_text": FLAG,
    "return_tensors": FLAG,
    "clean_up_tokenization_spaces": FLAG,
    "continue_final_message": FLAG,
    "skip_special_tokens": FLAG,
}


class Declaration(NamedTuple):
    """What one of transformers' other tasks takes."""

    parameters: Mapping[str, ParameterType]
    keyword_parts: tuple[str, ...] = ()
    example: Parameters | None = None  # The parameters with which it can answer for any image.


DECLARATIONS = {
    "object-detection": Declaration({"threshold": PROBABILITY}, example={}),
    "depth-estimation": Declaration({}, example={}),
    "image-to-image": Declaration({}),
    "keypoint-matching": Declaration({"threshold": PROBABILITY}),
    "image-feature-extraction": Declaration({"pool": FLAG, "return_tensors": FLAG}, example={}),
    "image-segmentation": Declaration(
        {
            "subtask": types.word("semantic", "instance", "panoptic"),
            "threshold": PROBABILITY,
            "mask_threshold": PROBABILITY,
            "overlap_mask_area_threshold": PROBABILITY,
        },
        example={},
    ),
    "mask-generation": Declaration(
        {
            "points_per_batch": integer(1, 256),
            "points_per_crop": integer(1, 64),
            "crops_n_layers": integer(0, 2),
            "crop_overlap_ratio": PROBABILITY,
            "crop_n_points_downscale_factor": integer(1, 64),
            "pred_iou_thresh": PROBABILITY,
            "stability_score_thresh": PROBABILITY,
            "stability_score_offset": number(-100, 100),
            "mask_threshold": number(-100, 100),
            "crops_nms_thresh": PROBABILITY,
            "max_hole_area": integer(0),
            "max_sprinkle_area": integer(0),
            "output_rle_mask": FLAG,
            "output_bboxes_mask": FLAG,
        }
    ),
    "video-classification": Declaration(
        {
            **_RANKING,
            "function_to_apply": types.ACTIVATION,
            "num_frames": integer(1, 256),
            "frame_sampling_rate": integer(1, 256),
        }
    ),
    "zero-shot-image-classification": Declaration(LABELLING, example=_EXAMPLE_LABELS),
    "zero-shot-object-detection": Declaration(
        {**_RANKING, "candidate_labels": LABELS, "threshold": PROBABILITY},
        ("image", "candidate_labels"),
        _EXAMPLE_LABELS,
    ),
    "image-to-text": Declaration({"prompt": TEXT}, example={}),
    "visual-question-answering": Declaration(
        {**_RANKING, **_PADDING, "question": _TEXTS},
        ("image", "question"),
        {"question": "What is this?"},
    ),
    "document-question-answering": Declaration(
        {
            "top_k": integer(1, 1000),
            "question": TEXT,
            "word_boxes": ANYTHING,
            "max_answer_len": integer(1),
            "max_question_len": integer(1),
            "handle_impossible_answer": FLAG,
            "lang": types.text(100),
        },
        ("image", "question", "word_boxes"),
    ),
    "table-question-answering": Declaration(
        {**_PADDING, "query": _TEXTS, "sequential": FLAG}, ("table", "query")
    ),
    "image-text-to-text": Declaration(_CHAT_PARAMETERS, ("images", "text")),
    "any-to-any": Declaration({**_CHAT_PARAMETERS, "generation_mode": TEXT}, ("text",)),
    "text-to-audio": Declaration({}),
    "decision": Declaration({}),
}


class PassThroughTask(MediaTask):
    """A task that leaves lists to its pipeline, and counts tokens only as the model gets them."""

    is_slow = True

    def __init__(self, name: str | None, pipeline: Any, settings: Settings) -> None:
        super().__init__(name, pipeline, settings)
        model = getattr(pipeline, "model", None) if name else None
        self._limit = token_limit(model, settings) if hasattr(model, "config") else None
        generates = hasattr(model, "can_generate") and model.can_generate()  # type: ignore[union-attr]
        self.decoding = Decoding(pipeline, settings) if generates else None

    def check_length(self, parameters: Parameters, tokens: int) -> None:
        if self._limit and tokens > self._limit.tokens:
            raise self._limit.refusal(tokens)
        if self.decoding and not self.pipeline.model.config.is_encoder_decoder:
            self.decoding.with_length(parameters.get("generate_kwargs", parameters), tokens)

    def is_list(self, inputs: Any, parameters: Parameters) -> bool:
        return False

    def count_rows(self, value: Any, parameters: Parameters) -> int:
        names = {"candidate_labels", *self.keyword_parts}
        lists = [value, *map(parameters.get, names)]
        return math.prod(len(each) for each in lists if isinstance(each, list))

    def check(self, value: Any, parameters: Parameters, budget: Budget) -> CheckedInput:
        for key, _ in _entries([value, parameters]):
            if key in _FORBIDDEN:
                raise BadRequest(f"A request may not set {key}. Leave it out.")
        if takes_media(self.pipeline):
            value = self.media.read(value, budget)
            parameters = self.media.read(parameters, budget, None)
        return CheckedInput(value, parameters, runs_alone=True)


class DeclaredTask(PassThroughTask):
    """One of transformers' own tasks from `DECLARATIONS`."""

    def __init__(self, name: str, pipeline: Any, settings: Settings) -> None:
        super().__init__(name, pipeline, settings)
        self._declaration = DECLARATIONS[name]
        self.keyword_parts = self._declaration.keyword_parts

    def declare_parameters(self) -> Mapping[str, ParameterType]:
        declared = dict(self._declaration.parameters)
        if "image" in str(self.name) or getattr(self.pipeline, "image_processor", None):
            declared["timeout"] = TIMEOUT
        if self.decoding:
            generating = self.decoding.declare_parameters()
            declared = generating | declared | {"forward_params": generating["generate_kwargs"]}
        return declared

    def example(self) -> dict[str, Any] | None:
        short = {"max_new_tokens": 2} if self.decoding else {}
        if self.name == "text-to-audio" and not self.decoding:
            return {"inputs": EXAMPLE_TEXT}
        if (parameters := self._declaration.example) is None:
            return None
        return {"inputs": self.example_image(), "parameters": parameters | short}

    def resolve(self, parameters: Parameters) -> Parameters:
        if not self.decoding:
            return parameters
        names = parameters.keys() & {*self._declaration.parameters, "timeout"}
        own = {name: parameters.pop(name) for name in names}
        generating = self.decoding.resolve(parameters.pop("forward_params", {}) | parameters)
        generating = self.decoding.with_length(generating, 1)
        return own | {"generate_kwargs": generating} if generating else own

    def check(self, value: Any, parameters: Parameters, budget: Budget) -> CheckedInput:
        if isinstance(value, dict):  # A pipeline reads the parts of such an input only from there.
            parts = {name: parameters[name] for name in self.keyword_parts if name in parameters}
            parameters = {name: parameters[name] for name in parameters.keys() - parts.keys()}
            value = parts | value
            if "candidate_labels" in value:
                self.read({"candidate_labels": value["candidate_labels"]})
        if self.pipeline.tokenizer is not None:
            self._refuse_huge_texts(value, parameters)
        return super().check(value, parameters, budget)

    def _refuse_huge_texts(self, value: Any, parameters: Parameters) -> None:
        """Refuse a text that is far too long, before the pipeline tokenises all of it."""
        texts = [text for key, text in _entries([value, parameters]) if key in _TEXT_KEYS]
        if not takes_media(self.pipeline):
            texts += value if isinstance(value, list) else [value]
        for text in texts:
            if isinstance(text, str) and len(self.counter.shorten(text)) < len(text):
                raise self.counter.refusal([text], 0, "Shorten it")


class CustomTask(PassThroughTask):
    """A user's own pipeline, or whatever else model_fn has returned.

    It gets any parameter. If its model generates, those of `generate` have their usual bounds.
    """

    is_custom = True

    def __init__(self, name: str | None, pipeline: Any, settings: Settings) -> None:
        super().__init__(name, pipeline, settings)
        self.can_stream = bool(self.decoding) and str(name).startswith(_STREAMING)
        if self.decoding and self.can_stream:
            self.can_pause = not keeps_cache_on_model(pipeline, self.decoding.defaults)

    def declare_parameters(self) -> Mapping[str, ParameterType]:
        if self.name is None:
            return {"batch_size": ANYTHING}
        named = inspect.signature(self.pipeline._sanitize_parameters).parameters.values()
        declared = {each.name: ANYTHING for each in named if each.kind is not each.VAR_KEYWORD}
        if self.decoding:
            declared |= self.decoding.declare_parameters()
        return declared

    def prove_grouping(self, limits: SpeedupLimits) -> None:
        self.ungroupable_reason = "model_fn does not return one of transformers' own pipelines"

    def example(self) -> None:
        return None

    def read(self, given: Mapping[str, Any]) -> Parameters:
        known = {name: value for name, value in given.items() if name in self.parameter_types}
        return super().read(known) | {name: given[name] for name in given.keys() - known.keys()}

    def resolve(self, parameters: Parameters) -> Parameters:
        if self.decoding:
            # The parameters are only checked, and stay where the pipeline may expect them.
            self.decoding.with_length(self.decoding.resolve(parameters), 1)
            if "stop_strings" in parameters:
                parameters["tokenizer"] = self.pipeline.tokenizer
        return parameters

    def call(self, values: list[Any], parameters: Parameters, batch_size: int) -> list[Any]:
        if not callable(self.pipeline):
            raise ModelError(
                f"model_fn returned a {type(self.pipeline).__name__}, which cannot be called. "
                "Return a pipeline, or define predict_fn(data, model)."
            )
        return super().call(values, parameters, batch_size)


def _entries(values: list[Any]) -> Iterator[tuple[Any, Any]]:
    """Yield each key and value of the dicts in a request, however deeply they are nested."""
    for value in values:  # The list grows, so depth costs no recursion.
        if isinstance(value, dict):
            yield from value.items()
            values += value.values()
        elif isinstance(value, list):
            values += value
