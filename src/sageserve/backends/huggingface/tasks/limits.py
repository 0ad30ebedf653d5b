"""The limits on a model's inputs, and on what one request may ask for in all."""

import math
from typing import Any, NamedTuple

from sageserve.config.settings import Settings
from sageserve.errors import BadRequest

BYTES_PER_NUMBER = 4  # No format of replies has fewer.

_RELATIVE_TOKENS = 2048  # Attention's memory grows with the square of an input's length.
_FRAMES_PER_SECOND = 50  # wav2vec2 and its like make so many tokens of a second of sound.
_DEFAULT_INPUTS = 100_000
_MAX_IMAGES = 4  # A request's images may have the pixels of this many largest ones.
_MAX_KEPT_TOKENS = 2**17  # A token takes about 50 bytes while it waits for the model.
_POSITION_TABLE = "embeddings.position_embeddings"
# The names under which a config gives its positions.
_INPUT_POSITIONS = ("max_encoder_position_embeddings", "max_position_embeddings", "max_seq_len")
_OUTPUT_POSITIONS = ("max_target_positions", "max_decoder_position_embeddings", *_INPUT_POSITIONS)


class OverLimit(BadRequest):
    """A request that is well formed, but asks for more than a limit allows."""


class TokenLimit(NamedTuple):
    """The most tokens in one input of a model."""

    tokens: int
    is_models_own: bool  # The model has no more positions, so that no setting can raise it.

    def refusal(self, count: object, advice: str = "Shorten it") -> OverLimit:
        if self.is_models_own:
            limit = f"the model takes at most {self.tokens} (SAGESERVE_MAX_INPUT_TOKENS). {advice}."
        else:
            limit = f"the limit is {self.tokens}. {advice}, or raise SAGESERVE_MAX_INPUT_TOKENS."
        return OverLimit(f"The input has {count} tokens, but {limit}")


def token_limit(model: Any, settings: Settings) -> TokenLimit:
    """Work out the limit. A setting can raise it only if the model's positions are relative."""
    positions = own_token_limit(model)
    wanted = settings.max_input_tokens or positions or _RELATIVE_TOKENS
    if positions and wanted >= positions:
        return TokenLimit(positions, True)
    return TokenLimit(wanted, False)


def own_token_limit(model: Any) -> int | None:
    """Return how many tokens a model has positions for, or None if those are relative."""
    config = _text_config(getattr(model.config, "encoder", None) or model.config)
    positions = _positions(config, _INPUT_POSITIONS)
    if positions and (padding_id := position_padding_id(model)) is not None:
        return positions - padding_id - 1
    return positions


def position_padding_id(model: Any) -> int | None:
    """Return the padding id after which RoBERTa and its relatives count their positions."""
    modules = model.named_modules() if hasattr(model, "named_modules") else ()
    table = next((each for name, each in modules if name.endswith(_POSITION_TABLE)), None)
    return getattr(table, "padding_idx", None)


def is_library_class(model: Any) -> bool:
    """Whether a model is of one of transformers' own classes."""
    return type(model).__module__.startswith("transformers.models.")


def rope_settings(config: Any) -> str:
    """Return how a config scales its rotary positions, as a text in which to look for a name."""
    return str(getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None))


def embedding_rows(model: Any) -> int | None:
    """Return how many different tokens a model can read, if that is known."""
    try:
        return getattr(model.get_input_embeddings(), "num_embeddings", None)
    except (AttributeError, NotImplementedError):  # Not every model reads tokens through a table.
        return None


def audio_seconds(settings: Settings) -> float:
    """Return how much sound a model of wav2vec2's kind may read at once. Its frames are tokens."""
    return (settings.max_input_tokens or _RELATIVE_TOKENS) / _FRAMES_PER_SECOND


def output_positions(model: Any) -> float:
    """Return the length of the longest sequence that a model can generate, with its prompt."""
    config = _text_config(getattr(model.config, "decoder", None) or model.config)
    return _positions(config, _OUTPUT_POSITIONS) or math.inf


def _text_config(config: Any) -> Any:
    return getattr(config, "text_config", None) or config


def _positions(config: Any, names: tuple[str, ...]) -> int | None:
    """Return a config's number of positions, or None if they are relative."""
    if getattr(config, "position_biased_input", True) is False:  # DeBERTa has the key all the same.
        return None
    counts = (getattr(config, name, None) for name in names)
    return next((count for count in counts if isinstance(count, int) and count > 0), None)


class Budget:
    """Adds up what one request asks for, and raises `OverLimit` once that is over a limit."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._max_inputs = settings.max_inputs or (
            math.inf if settings.batch_transform else _DEFAULT_INPUTS
        )
        self._max_reply = settings.max_response_size
        self._inputs = self._reply_bytes = self._tokens = self._blanks = self.pixels = 0
        self._seconds = 0.0

    @property
    def seconds_left(self) -> float:
        return self._settings.max_audio_seconds - self._seconds

    def add_inputs(self, count: int, what: str = "inputs, counting each label of each") -> None:
        self._inputs += count
        if self._inputs > self._max_inputs:
            raise OverLimit(
                f"The request has {self._inputs} {what}, but the limit is {self._max_inputs}. "
                "Send fewer at a time, or raise SAGESERVE_MAX_INPUTS."
            )

    def may_keep(self, tokens: int) -> bool:
        """Count an input's tokens, and tell whether there is room to keep them until it runs."""
        self._tokens += tokens
        return self._tokens <= _MAX_KEPT_TOKENS

    def add_blank_characters(self, count: int) -> None:
        """Bound the tokenizer's work on a text that is read again for each passage or label."""
        self._blanks += count
        if self._blanks > self._settings.max_request_size:
            raise OverLimit(
                "A text with hardly a token in it would be read again for each passage or label. "
                "Take out its long runs of spaces, and of letters with no space between them."
            )

    def add_reply(self, size: int) -> None:
        """Count the least that an answer adds to the reply, so as to make none that is too big."""
        self._reply_bytes += size
        if self._reply_bytes > self._max_reply:
            raise OverLimit(
                f"The reply would be over the limit of {self._max_reply} bytes. Ask for less at a "
                "time, or raise TS_MAX_RESPONSE_SIZE."
            )

    def add_pixels(self, count: int) -> None:
        self.pixels += count
        if self.pixels > (limit := _MAX_IMAGES * self._settings.max_image_pixels):
            raise OverLimit(
                f"The request's images have over {limit} pixels in all. Send fewer at a time, or "
                "raise SAGESERVE_MAX_IMAGE_PIXELS."
            )

    def add_audio(self, seconds: float) -> None:
        self._seconds += seconds
        if self.seconds_left < 0:
            raise OverLimit(
                f"The request has over {self._settings.max_audio_seconds} s of audio. Send less "
                "at a time, or raise SAGESERVE_MAX_AUDIO_SECONDS."
            )
