"""The request that the banner of `sageserve serve` shows, chosen to fit the loaded model."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

# The tasks whose whole input is one file, with what it holds, a name for it and its media type.
_IMAGE, _AUDIO = ("an image", "photo.jpg", "image/jpeg"), ("audio", "speech.wav", "audio/wav")
_MEDIA = {
    "depth-estimation": _IMAGE,
    "image-classification": _IMAGE,
    "image-feature-extraction": _IMAGE,
    "image-segmentation": _IMAGE,
    "image-to-image": _IMAGE,
    "image-to-text": _IMAGE,
    "mask-generation": _IMAGE,
    "object-detection": _IMAGE,
    "audio-classification": _AUDIO,
    "automatic-speech-recognition": _AUDIO,
}
# With any of these hooks, a script decides what a request must hold.
_INPUT_HOOKS = {"input_fn", "predict_fn", "batch_predict_fn", "transform_fn"}


class Example(NamedTuple):
    """A request, as curl's arguments, and the sentence that introduces it."""

    invitation: str
    arguments: list[str]


def _sending_file(file: Path | str, content_type: str) -> list[str]:
    return ["-H", f"Content-Type: {content_type}", "--data-binary", f"@{file}"]


ANY_REQUEST = Example(
    "Try it, with your model's input in request.json:",
    _sending_file("request.json", "application/json"),
)


def example_request(facts: Mapping[str, Mapping[str, Any]]) -> Example:
    """Choose a request by what the server has reported. It never guesses at a body."""
    if warmups := facts["config"]["warmup"]:  # The model has just answered these.
        file, content_type, accept = warmups[0]
        arguments = _sending_file(Path(facts["layout"]["root"], file), content_type)
        if accept:
            arguments += ["-H", f"Accept: {accept}"]
        return Example("Try it, with its warm-up request:", arguments)
    load = facts["load"]
    if _INPUT_HOOKS.intersection(load["hooks"]):
        return ANY_REQUEST
    if load["example"]:
        # The text may hold a model's own tokens. As ASCII, it has nothing for a terminal to act on.
        body = json.dumps(json.loads(load["example"]))
        return Example("Try it:", ["-H", "Content-Type: application/json", "-d", body])
    if load["task"] in _MEDIA:
        what, file, content_type = _MEDIA[load["task"]]
        return Example(f"Try it, with {what} in {file}:", _sending_file(file, content_type))
    return ANY_REQUEST
