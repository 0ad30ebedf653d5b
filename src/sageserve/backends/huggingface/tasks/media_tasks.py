"""Image classification and the tasks on audio, which check each input of a list by itself."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from sageserve.backends.huggingface.bodies import is_image
from sageserve.backends.huggingface.media import MediaReader
from sageserve.backends.huggingface.tasks import parameters as types
from sageserve.backends.huggingface.tasks.decoding import Decoding
from sageserve.backends.huggingface.tasks.interface import (
    CheckedInput,
    Parameters,
    SpeedupLimits,
    Task,
)
from sageserve.backends.huggingface.tasks.limits import Budget, OverLimit, audio_seconds
from sageserve.backends.huggingface.tasks.parameters import FLAG, ParameterType, integer, number
from sageserve.config.settings import Settings
from sageserve.errors import BadRequest
from sageserve.protocol.messages import Usage

TIMEOUT = number(0, 3600)  # This is for fetching a URL.
LABELS = types.labels(1000)  # All of them go through the model in one call.
LABELLING = {"candidate_labels": LABELS, "hypothesis_template": types.TEMPLATE}

_IMAGE_TOKENS, _TEXTS_PER_IMAGE = 128, 5  # An image costs about as much as these.
_WHISPER_PROMPT_TOKENS = 4
_CHUNK_SECONDS = 30
_ONLY_FOR_WINDOWS = object()  # Whisper is to make timestamps, which the caller has not asked for.
# These parameters of speech recognition are the pipeline's own, and not for `generate`.
_PIPELINE_PARAMETERS = (
    "chunk_length_s",
    "stride_length_s",
    "return_timestamps",
    "return_language",
    "ignore_warning",
    "decoder_kwargs",
)


class MediaTask(Task):
    """A task whose inputs hold images, audio or video, which a request may give as base64."""

    can_pause = False  # Some such models keep a call's state on themselves.

    def __init__(self, name: str | None, pipeline: Any, settings: Settings) -> None:
        super().__init__(name, pipeline, settings)
        self.media = MediaReader(pipeline, settings)

    def example_image(self) -> Any:
        """Make an image of the model's own size, since not every processor resizes one."""
        from PIL import Image

        size = getattr(self.pipeline.model.config, "image_size", None) or 224
        height, width = np.broadcast_to(size, 2).tolist()
        return Image.linear_gradient("L").resize((width, height)).convert("RGB")

    def check_model(self) -> None:
        """Skip the check of the tokenizer, which for such a model is often that of its output."""

    def estimate(self, value: Any, parameters: Parameters) -> float:
        return self.count_rows(value, parameters) * _TEXTS_PER_IMAGE

    def call(self, values: list[Any], parameters: Parameters, batch_size: int) -> list[Any]:
        return [self.pipeline(value, **parameters) for value in values]

    def usage(self, item: CheckedInput) -> Usage:
        return Usage()


class ImageClassification(MediaTask):
    """Labels an image."""

    can_pause = True

    def declare_parameters(self) -> Mapping[str, ParameterType]:
        return {
            "top_k": integer(0),
            "function_to_apply": types.ACTIVATION,
            "timeout": TIMEOUT,
        }

    def prove_grouping(self, limits: SpeedupLimits) -> None:
        self.ungroupable_reason = None  # Images of one size are stacked, and never padded.

    def example(self) -> dict[str, Any]:
        return {"inputs": self.example_image()}

    def check(self, value: Any, parameters: Parameters, budget: Budget) -> CheckedInput:
        image = self.media.read(value, budget)
        if not (isinstance(image, str) or is_image(image)):
            raise BadRequest(
                f"An input is {value!r:.100}, which is not an image. Send the file itself under "
                'its Content-Type, or as base64 under "inputs".'
            )
        return CheckedInput(image, parameters, _IMAGE_TOKENS, runs_alone=isinstance(image, str))

    call = Task.call  # Images of one size can share a call.


class AudioTask(MediaTask):
    """A task on a sound. It gets samples, so that their length is known before the model runs."""

    is_slow = True

    def __init__(self, name: str, pipeline: Any, settings: Settings) -> None:
        super().__init__(name, pipeline, settings)
        # Some extractors cut a sound to the length that their model is defined for.
        lengths = ("n_samples", "max_length", "nb_max_samples")
        has_length = any(getattr(pipeline.feature_extractor, name, None) for name in lengths)
        self.max_seconds = math.inf if has_length else audio_seconds(settings)

    def example(self) -> dict[str, Any] | None:
        return {"inputs": np.zeros(self.media.sampling_rate, np.float32)}

    def is_list(self, inputs: Any, parameters: Parameters) -> bool:
        return isinstance(inputs, list) and not isinstance(inputs[0], int | float)

    def check(self, value: Any, parameters: Parameters, budget: Budget) -> CheckedInput:
        sound, seconds = self.media.read_audio(value, budget)
        self.check_seconds(seconds, "Send a shorter sound")
        return CheckedInput(sound, parameters, runs_alone=True)

    def check_seconds(self, seconds: float, advice: str) -> None:
        """Refuse more sound in one call of the model than its memory is bounded for."""
        if seconds > self.max_seconds:
            raise OverLimit(
                f"The model would read {seconds:.0f} s of sound at once, but the limit is "
                f"{self.max_seconds:.0f} s. {advice}, or raise SAGESERVE_MAX_INPUT_TOKENS, of "
                "which a second takes 50."
            )


class AudioClassification(AudioTask):
    """Labels a sound."""

    def declare_parameters(self) -> Mapping[str, ParameterType]:
        return {"top_k": integer(0), "function_to_apply": types.ACTIVATION}


class ZeroShotAudioClassification(AudioTask):
    """Scores a sound against the caller's labels."""

    def declare_parameters(self) -> Mapping[str, ParameterType]:
        return LABELLING

    def example(self) -> dict[str, Any] | None:
        return {**(super().example() or {}), "parameters": {"candidate_labels": ["rain", "wind"]}}


class SpeechRecognition(AudioTask):
    """Transcribes speech of any length."""

    def __init__(self, name: str, pipeline: Any, settings: Settings) -> None:
        super().__init__(name, pipeline, settings)
        self._is_whisper = pipeline.type == "seq2seq_whisper"
        self._decoding = Decoding(pipeline, settings) if pipeline.model.can_generate() else None

    def declare_parameters(self) -> Mapping[str, ParameterType]:
        # Whisper would drop the part of a chunk that is beyond its window.
        longest = self.pipeline.feature_extractor.chunk_length if self._is_whisper else 1e6
        seconds = number(0, longest)
        decoding = self._decoding
        generating = decoding.declare_parameters(self._whisper_parameters) if decoding else {}
        return generating | {
            "chunk_length_s": types.either(number(1, longest), number(0, 0)._replace(allowed="0")),
            "stride_length_s": types.either(seconds, types.pair(seconds, seconds)),
            "return_timestamps": types.either(FLAG, types.word("word", "char")),
            "return_language": FLAG,
            "ignore_warning": FLAG,
            "decoder_kwargs": types.nested("decoder_kwargs", {"beam_width": integer(1, 1000)}),
        }

    def example(self) -> dict[str, Any] | None:
        short = {"parameters": {"max_new_tokens": 2}} if self._decoding else {}
        return {**(super().example() or {}), **short}

    def resolve(self, parameters: Parameters) -> Parameters:
        if self._decoding:
            generating = self._decoding.resolve(parameters)
            parameters = {
                name: generating.pop(name) for name in _PIPELINE_PARAMETERS if name in generating
            }
            forced = generating.pop("forced_decoder_ids", [])
            generating = self._language_and_task(forced) | generating
            first = _WHISPER_PROMPT_TOKENS if self._is_whisper else 1
            parameters["generate_kwargs"] = self._decoding.with_length(generating, first)
        options = self.defaults | parameters
        overlap = np.sum(np.broadcast_to(options.get("stride_length_s") or 0, 2))
        if overlap > (options.get("chunk_length_s") or _CHUNK_SECONDS) * 3 / 4:
            raise BadRequest("The strides on both sides may be at most 3/4 of chunk_length_s.")
        return parameters

    def check(self, value: Any, parameters: Parameters, budget: Budget) -> CheckedInput:
        sound, seconds = self.media.read_audio(value, budget)
        options = self.defaults | parameters
        if chunk := options.get("chunk_length_s"):
            self.check_seconds(min(chunk, seconds), "Lower chunk_length_s")
        elif self._is_whisper:
            # Whisper needs timestamps to find where each next window begins.
            is_long = seconds > self.pipeline.feature_extractor.chunk_length
            if is_long and not options.get("return_timestamps"):
                parameters = parameters | {"return_timestamps": _ONLY_FOR_WINDOWS}
        elif self.pipeline.type.startswith("ctc") and seconds > self.max_seconds:
            parameters = parameters | {"chunk_length_s": min(_CHUNK_SECONDS, self.max_seconds)}
        else:
            self.check_seconds(seconds, "Give chunk_length_s")
        return CheckedInput(sound, parameters, runs_alone=True)

    def call(self, values: list[Any], parameters: Parameters, batch_size: int) -> list[Any]:
        parameters = dict(parameters)
        if "generate_kwargs" in parameters:  # The pipeline of transformers 4 writes to this dict.
            parameters["generate_kwargs"] = dict(parameters["generate_kwargs"])
        if parameters.get("return_timestamps") is not _ONLY_FOR_WINDOWS:
            return super().call(values, parameters, batch_size)
        results = super().call(values, parameters | {"return_timestamps": True}, batch_size)
        if parameters.get("return_language"):
            return results
        return [{"text": each["text"]} for each in results]

    def _language_and_task(self, forced_decoder_ids: list[list[int]]) -> Parameters:
        """Translate Whisper's old way to choose these, which transformers has dropped."""
        config, ids = self.pipeline.model.generation_config, {id for _, id in forced_decoder_ids}
        tables = {"language": "lang_to_id", "task": "task_to_id"}
        return {
            parameter: name
            for parameter, table in tables.items()
            for name, id in getattr(config, table, {}).items()
            if id in ids
        }

    @property
    def _whisper_parameters(self) -> Mapping[str, ParameterType]:
        """The parameters that Whisper adds to those of `generate`."""
        if not self._is_whisper:
            return {}
        temperature = number(0, 1000)
        return {
            "language": types.text(100),
            "task": types.word("transcribe", "translate"),
            "return_timestamps": FLAG,
            "temperature": types.either(temperature, types.list_of(temperature, 10, 1)),
            "condition_on_prev_tokens": FLAG,
            "compression_ratio_threshold": number(0, 1000),
            "logprob_threshold": number(-1000, 0),
            "no_speech_threshold": types.PROBABILITY,
            "forced_decoder_ids": types.list_of(types.pair(integer(0, 4), integer(0)), 4),
        }
