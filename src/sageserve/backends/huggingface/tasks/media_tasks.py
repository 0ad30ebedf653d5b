"""The tasks on images and audio that are tested, and whose lists are run input by input."""

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from sageserve.backends.huggingface.media import MediaReader
from sageserve.backends.huggingface.tasks import parameters as kinds
from sageserve.backends.huggingface.tasks.decoding import Decoding
from sageserve.backends.huggingface.tasks.interface import Item, Parameters, Task
from sageserve.backends.huggingface.tasks.limits import Budget
from sageserve.backends.huggingface.tasks.parameters import FLAG, Kind, number, whole
from sageserve.config.settings import Settings
from sageserve.errors import BadRequest

TIMEOUT = number(0, 3600)  # This is for fetching a URL.

_IMAGE_TOKENS = 128  # An image costs about as much as a text of this length.
_WHISPER_PROMPT_TOKENS = 4
# A CTC model's memory grows with its input, so longer audio is read in chunks.
_MAX_WHOLE_SECONDS, _CHUNK_SECONDS = 120, 30


class MediaTask(Task):
    """A task whose inputs hold images, audio or video, which a request may give as base64."""

    can_pause = False  # Some such models keep a call's state on themselves.

    def __init__(self, name: str | None, pipeline: Any, settings: Settings) -> None:
        super().__init__(name, pipeline, settings)
        self.media = MediaReader(pipeline, settings)

    def check_model(self) -> None:
        """The tokenizer of such a model is often for its output, and so is not checked."""


class ImageClassification(MediaTask):
    """Labels an image."""

    can_pause = True
    own_parameters: ClassVar[Mapping[str, Kind]] = {
        "top_k": whole(0),
        "function_to_apply": kinds.ACTIVATION,
        "timeout": TIMEOUT,
    }

    def example(self) -> dict[str, Any]:
        return {"inputs": example_image()}

    def check(self, value: Any, parameters: Parameters, budget: Budget) -> Item:
        image = self.media.read(value, budget)
        if not (isinstance(image, str) or type(image).__module__.startswith("PIL.")):
            raise BadRequest(
                f"An input is {value!r:.100}, which is not an image. Send the file itself under "
                'its Content-Type, or as base64 under "inputs".'
            )
        return Item(image, parameters, _IMAGE_TOKENS, runs_alone=isinstance(image, str))


class AudioTask(MediaTask):
    """A task on a sound. It gets samples, so that their length is known before the model runs."""

    is_slow = True

    def example(self) -> dict[str, Any] | None:
        return {"inputs": np.zeros(self.media.sampling_rate, np.float32)}

    def is_list(self, inputs: Any, given: Mapping[str, Any]) -> bool:
        return isinstance(inputs, list) and not isinstance(inputs[0], int | float)

    def check(self, value: Any, parameters: Parameters, budget: Budget) -> Item:
        return Item(self.media.read_audio(value, budget), parameters, runs_alone=True)

    def run(self, items: list[Item], batch_size: int) -> list[Any]:
        return [self.pipeline(item.value, **item.parameters) for item in items]


class AudioClassification(AudioTask):
    """Labels a sound."""

    own_parameters: ClassVar[Mapping[str, Kind]] = {
        "top_k": whole(0),
        "function_to_apply": kinds.ACTIVATION,
    }


class SpeechRecognition(AudioTask):
    """Transcribes speech of any length."""

    def __init__(self, name: str, pipeline: Any, settings: Settings) -> None:
        super().__init__(name, pipeline, settings)
        self._is_whisper = pipeline.type == "seq2seq_whisper"
        self._decoding = Decoding(pipeline, settings) if pipeline.model.can_generate() else None

    def declare_parameters(self) -> Mapping[str, Kind]:
        seconds = number(0, 600)
        declared = {
            "chunk_length_s": kinds.either(kinds.where("0", lambda v: v == 0), number(1, 600)),
            "stride_length_s": kinds.either(seconds, kinds.pair(seconds, seconds)),
            "return_timestamps": kinds.either(FLAG, kinds.word("word", "char")),
            "return_language": FLAG,
            "ignore_warning": FLAG,
            "decoder_kwargs": kinds.nested("decoder_kwargs", {"beam_width": whole(1, 1000)}),
        }
        generating = self._generating()
        return generating | declared | {"generate_kwargs": kinds.nested("generate", generating)}

    def example(self) -> dict[str, Any] | None:
        short = {"parameters": {"max_new_tokens": 2}} if self._decoding else {}
        return {**(super().example() or {}), **short}

    def read(self, given: Mapping[str, Any]) -> Parameters:
        parameters = super().read(given)
        generating = parameters.pop("generate_kwargs", {})
        if "return_timestamps" in generating:
            parameters.setdefault("return_timestamps", generating.pop("return_timestamps"))
        own = ("chunk_length_s", "stride_length_s", "ignore_warning", "decoder_kwargs")
        for name in list(parameters):
            if name not in own and not name.startswith("return_"):
                generating[name] = parameters.pop(name)
        if self._decoding and generating:
            first = _WHISPER_PROMPT_TOKENS if self._is_whisper else 1
            generating = self._decoding.with_length(self._decoding.read(generating), first)
            parameters["generate_kwargs"] = generating
        options = self.defaults | parameters
        overlap = np.sum(np.broadcast_to(options.get("stride_length_s") or 0, 2))
        if overlap > (options.get("chunk_length_s") or _CHUNK_SECONDS) * 3 / 4:
            raise BadRequest("The strides on both sides may be at most 3/4 of chunk_length_s.")
        return parameters

    def run(self, items: list[Item], batch_size: int) -> list[Any]:
        (item,) = items
        options, added = self.defaults | item.parameters, {}
        if isinstance(item.value, np.ndarray) and not options.get("chunk_length_s"):
            seconds = len(item.value) / self.media.sampling_rate
            if self._is_whisper:
                # Whisper needs timestamps to find where each next window begins.
                is_long = len(item.value) > self.pipeline.feature_extractor.n_samples
                if is_long and not options.get("return_timestamps"):
                    added["return_timestamps"] = True
            elif self.pipeline.type.startswith("ctc") and seconds > _MAX_WHOLE_SECONDS:
                return [self._transcribe(item, chunk_length_s=_CHUNK_SECONDS)]
        answer = self._transcribe(item, **added)
        if added and not options.get("return_language"):
            answer.pop("chunks", None)
        return [answer]

    def _transcribe(self, item: Item, **added: Any) -> Any:
        parameters = item.parameters | added
        if "generate_kwargs" in parameters:  # The pipeline of transformers 4 writes to this dict.
            parameters["generate_kwargs"] = dict(parameters["generate_kwargs"])
        return self.pipeline(item.value, **parameters)

    def _generating(self) -> dict[str, Kind]:
        if not self._decoding:
            return {}
        declared = self._decoding.declare_parameters()
        if self._is_whisper:
            temperature = number(0, 1000)
            declared |= {
                "language": kinds.text(100),
                "task": kinds.word("transcribe", "translate"),
                "return_timestamps": FLAG,
                "temperature": kinds.either(temperature, kinds.list_of(temperature, 10, 1)),
                "condition_on_prev_tokens": FLAG,
                "compression_ratio_threshold": number(0, 1000),
                "logprob_threshold": number(-1000, 0),
                "no_speech_threshold": kinds.PROBABILITY,
                "forced_decoder_ids": kinds.refused("language and task have taken its place"),
            }
        return declared


def example_image() -> Any:
    from PIL import Image

    return Image.linear_gradient("L").convert("RGB")
