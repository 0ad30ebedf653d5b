"""What our own pipelines share: their base class, and the defaults that their tasks count on."""

from typing import Any

PREFIX = "sageserve-"  # transformers refuses the names of the tasks that it has dropped.
DEFAULT_NEW_TOKENS = 256  # This is the default of transformers' own pipelines too.

_LENGTHS = ("max_length", "max_new_tokens")
_DEFAULT_WINDOW, _DEFAULT_STRIDE = 384, 128  # These are the tokens for question answering.
_UNSET_LENGTH = 20  # Old files hold this `max_length` where their authors chose none.


class OwnPipeline:
    """A mixin for our pipelines. It must come before transformers' base class."""

    _load_tokenizer = True
    _load_processor = _load_image_processor = _load_feature_extractor = False
    _load_video_processor = False

    def __init__(self, *, task: str, **parts: Any) -> None:
        super().__init__(task=task.removeprefix(PREFIX), **parts)  # type: ignore[call-arg]


def default_length(model: Any, chosen: dict[str, Any]) -> dict[str, Any]:
    """Return the default limit on new tokens, unless the model or `chosen` sets a length."""
    given = model.generation_config.to_diff_dict() | chosen
    if given.get("max_new_tokens") or given.get("max_length") not in (None, _UNSET_LENGTH):
        return {}
    return {"max_new_tokens": DEFAULT_NEW_TOKENS}


def generation_options(defaults: dict[str, Any], asked: dict[str, Any]) -> dict[str, Any]:
    """Lay a call's options over the defaults. Either kind of length replaces both kinds."""
    if any(asked.get(name) for name in _LENGTHS):
        defaults = {name: value for name, value in defaults.items() if name not in _LENGTHS}
    return defaults | asked


def window_sizes(tokenizer: Any, length: int | None, stride: int | None) -> tuple[int, int]:
    """Return the tokens in a window of a context, and how many of them the next one repeats."""
    length = length or min(tokenizer.model_max_length, _DEFAULT_WINDOW)
    return length, min(length // 2, _DEFAULT_STRIDE) if stride is None else stride
