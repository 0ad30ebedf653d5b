"""Checks a request's `inputs` and `parameters`, and runs them as one call or as a stream."""

import contextlib
import difflib
import inspect
import math
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch

from sageserve.backends import cuda
from sageserve.backends.failures import describe, is_from_libraries
from sageserve.backends.huggingface.media import MediaReader, takes_media
from sageserve.config.settings import Settings
from sageserve.errors import BadRequest, ModelError, SageserveError

_ALIASES = {"sentiment-analysis": "text-classification", "ner": "token-classification"}
# With these parameters a caller could run code of its own, or start processes.
_FORBIDDEN = ("custom_generate", "trust_remote_code", "chat_template", "num_workers")
# These pipelines take any keyword, so a misspelt one would change the answer in silence. Each is
# listed with the parameters that it takes beyond those in its signature and its tokenizer's.
_UNCHECKED = {
    "text-classification": (),
    "feature-extraction": (),
    "zero-shot-classification": ("candidate_labels", "hypothesis_template", "multi_label"),
}
_TRUNCATING = ("text-classification", "feature-extraction")
_STREAMING = ("text-generation", "text2text-generation", "summarization", "translation")


class Call(NamedTuple):
    """A checked request, as the arguments of a pipeline."""

    inputs: Any
    parameters: dict[str, Any]
    stream: bool


def is_pipeline(model: Any) -> bool:
    pipelines = sys.modules.get("transformers.pipelines")
    return pipelines is not None and isinstance(model, pipelines.Pipeline)


class PipelineCaller:
    """Calls a pipeline, or whatever a script's model_fn has returned in its place."""

    def __init__(self, model: Any, settings: Settings) -> None:
        self._model = model
        self.task = task_of(model)
        self._settings = settings
        self._takes_media = takes_media(model)
        self.lock = FairLock()  # Hold it around `read_all` and `run`. A stream takes it by itself.
        self._known = _known_parameters(model, self.task)

    def predict(self, data: Any) -> Any:
        with self.lock:
            return self.run(self.read_all([data])[0])

    def read_all(self, records: list[Any]) -> list[Call]:
        """Check records, and decode their media under one limit on the pixels of them all."""
        media = MediaReader(self._model, self._settings) if self._takes_media else None
        return [self._read(record, media) for record in records]

    def _read(self, data: Any, media: MediaReader | None) -> Call:
        """Check one record. Without an `inputs` key, all but its parameters is the input."""
        inputs, parameters, stream = data, {}, False
        if isinstance(data, dict):
            rest = dict(data)
            parameters, stream = rest.pop("parameters", None), rest.pop("stream", False)
            if not isinstance(parameters, dict | None):
                raise BadRequest('"parameters" must be an object, such as {"top_k": 2}.')
            parameters = dict(parameters or {})
            stream = parameters.pop("stream", stream)
            inputs = rest.pop("inputs", rest)
            if near := difflib.get_close_matches("parameters", list(map(str, rest)), 1, 0.8):
                raise BadRequest(f'The request has "{near[0]}". Did you mean "parameters"?')
        if not isinstance(stream, bool | None):
            raise BadRequest('"stream" must be true or false.')
        if inputs is None or (isinstance(inputs, list | dict) and not inputs):
            raise BadRequest('The request has no inputs. Send such as {"inputs": "Some text"}.')
        _refuse_forbidden([parameters, inputs])
        if media:
            inputs, parameters = media.read(inputs), media.read(parameters, None)
        return Call(inputs, self._checked(parameters), bool(stream))

    def run(self, call: Call) -> Any:
        if not callable(self._model):
            raise ModelError(
                f"model_fn returned a {type(self._model).__name__}, which cannot be called. "
                "Return a pipeline, or define predict_fn(data, model)."
            )
        if call.stream:
            return self._stream(call)
        with self.blaming_request(call), torch.no_grad():
            return self._model(call.inputs, **call.parameters)

    @contextlib.contextmanager
    def blaming_request(self, call: Call) -> Iterator[None]:
        """Turn most of a pipeline's errors into a 400, since it has no type for a bad input."""
        try:
            yield
        except (SageserveError, ImportError):
            raise
        except Exception as error:
            status, complaint = describe(error)
            if not self.task or status != 500 or cuda.damage_from(error):
                raise
            if not is_from_libraries(error):  # A script's own pipeline or model has raised it.
                raise
            if isinstance(error.__cause__, FileNotFoundError) and "ffmpeg" in complaint:
                raise SageserveError(
                    "Audio is decoded by ffmpeg, which is not installed. Add it to the image."
                ) from None
            raise BadRequest(
                f"The {self.task} call refused the request: "
                f"{' '.join(complaint.split()).rstrip('.'):.500}. {self._advice(error, call)}"
            ) from error

    def _stream(self, call: Call) -> Iterator[Any]:
        with self.blaming_request(call):
            yield from _stream_text(self._model, call, self.lock)

    def _advice(self, error: Exception, call: Call) -> str:
        if isinstance(call.inputs, dict) and call.inputs.keys().isdisjoint(("text", "question")):
            return 'Put the text or the chat under "inputs".'
        limit = getattr(self._model.tokenizer, "model_max_length", math.inf)
        if not (isinstance(error, RuntimeError | IndexError) and limit < 2**31):
            return "Check its inputs and parameters."
        advice = f"The model takes at most {limit} tokens. If the text has more, shorten it"
        if self.task in _TRUNCATING and not call.parameters.get("truncation"):
            advice += ', or send "parameters": {"truncation": true}'
        return f"{advice}."

    def _checked(self, parameters: dict[str, Any]) -> dict[str, Any]:
        """Update the parameters that transformers 5 has changed, and refuse unknown ones."""
        if parameters.get("return_all_scores") is False:
            del parameters["return_all_scores"]
        if "multi_class" in parameters:
            parameters["multi_label"] = parameters.pop("multi_class")
        if self._known and (unknown := parameters.keys() - self._known):
            name = min(unknown)
            spelling = "top_k" if name == "return_all_scores" else name
            near = difflib.get_close_matches(spelling, self._known, n=1)
            advice = f"Did you mean {near[0]}?" if near else "Leave it out."
            raise BadRequest(f"{self.task} has no parameter {name!r:.100}. {advice}")
        top_k = parameters.get("top_k")
        if not isinstance(top_k, int | None):  # The pipeline would silently ignore it.
            raise BadRequest(f"top_k is {top_k!r:.100}, but it must be a whole number or null.")
        if self.task == "zero-shot-classification" and not (
            parameters.get("candidate_labels") or self._model._preprocess_params
        ):
            raise BadRequest('Name the labels: "parameters": {"candidate_labels": ["a", "b"]}.')
        if "stop_strings" in parameters and self.task:
            parameters["tokenizer"] = self._model.tokenizer
        return parameters


def task_of(model: Any) -> str | None:
    return _ALIASES.get(model.task, model.task) if is_pipeline(model) else None


def _known_parameters(model: Any, task: str | None) -> set[str]:
    """List the parameters of a transformers pipeline that does not check them, or else none."""
    if task not in _UNCHECKED or not type(model).__module__.startswith("transformers."):
        return set()
    parameters = [
        *inspect.signature(model._sanitize_parameters).parameters.values(),
        *inspect.signature(model.tokenizer.__call__).parameters.values(),
    ]
    named = [each.name for each in parameters if each.kind is not each.VAR_KEYWORD]
    fixed = {"return_tensors", "text", "text_pair"} if task == "text-classification" else set()
    return {*named, *_UNCHECKED[task], "batch_size"} - fixed


def _refuse_forbidden(values: list[Any]) -> None:
    for value in values:  # The list grows, so depth costs no recursion.
        if isinstance(value, dict):
            if found := value.keys() & _FORBIDDEN:
                raise BadRequest(f"A request may not set {min(found)}. Leave it out.")
            values += value.values()
        elif isinstance(value, list):
            values += value


class FairLock:
    """A lock that a thread cannot take again while another one waits for it.

    A pipeline needs a lock because its tokenizer and its model store each call's settings.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._next_in_line = threading.Lock()

    def __enter__(self) -> None:
        with self._next_in_line:
            self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        self._lock.release()

    def give_way(self) -> None:
        """Let a waiting thread have the lock, and then take it back."""
        self.__exit__()
        self.__enter__()


def _stream_text(pipeline: Any, call: Call, lock: FairLock) -> Iterator[Any]:
    """Yield an event for each piece of generated text, and then the whole result."""
    inputs, parameters, _ = call
    if not str(getattr(pipeline, "task", "")).startswith(_STREAMING):
        raise BadRequest('Only generated text can be streamed. Leave out "stream".')
    is_chat = isinstance(inputs, list) and isinstance(inputs[0], dict)
    if not (isinstance(inputs, str) or is_chat) or parameters.get("num_return_sequences", 1) != 1:
        raise BadRequest("A stream is one text for one prompt or chat. Send each by itself.")
    from transformers import StoppingCriteriaList, TextIteratorStreamer

    decoding = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
    streamer = TextIteratorStreamer(pipeline.tokenizer, skip_prompt=True, **decoding)
    stop, can_pause = threading.Event(), not _keeps_cache_on_model(pipeline, parameters)

    def generate() -> Any:
        with lock:
            return pipeline(inputs, **keywords)

    def after_token(tokens: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
        if can_pause:
            lock.give_way()
        return torch.full((len(tokens),), stop.is_set(), device=tokens.device)

    # One beam is the default here, since a beam search knows its text only at its end.
    keywords = {"num_beams": 1, **parameters, "streamer": streamer}
    keywords["stopping_criteria"] = StoppingCriteriaList([after_token])
    # transformers' `generate` cannot yield between tokens, so it runs on a thread.
    with ThreadPoolExecutor(1) as thread:
        result = thread.submit(generate)
        result.add_done_callback(lambda _: streamer.text_queue.put(streamer.stop_signal))
        try:
            yield from ({"token": {"text": text}} for text in streamer if text)
            yield result.result()[0]
        finally:
            stop.set()


def _keeps_cache_on_model(pipeline: Any, parameters: dict[str, Any]) -> bool:
    """Whether the model may hold the cache, which another call between tokens would overwrite."""
    configs = [getattr(each, "generation_config", None) for each in (pipeline, pipeline.model)]
    kinds = [getattr(config, "cache_implementation", None) for config in configs]
    is_chosen = "cache_implementation" in str(parameters)  # This sees into `generate_kwargs` too.
    return is_chosen or any(kinds) or getattr(pipeline.model, "_is_stateful", False)
