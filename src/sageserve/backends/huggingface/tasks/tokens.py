"""Counts an input's tokens before the model runs, and tokenises little more than can be kept."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from sageserve.backends.huggingface.encoding.encoder import Row
from sageserve.backends.huggingface.tasks.limits import TokenLimit, embedding_rows
from sageserve.errors import BadRequest, ModelError

ASK_TO_TRUNCATE = 'Shorten it, or send "parameters": {"truncation": true}'
ASK_FOR_TRUNCATE_KEY = 'Shorten it, or send "truncate": true'  # The search formats have this key.

_MARGIN = 256  # A cut through a word changes fewer tokens than this before it.
_AMPLE_CHARACTERS_PER_TOKEN = 6  # This is more than most texts have, so that one try is enough.
_MAX_CHARACTERS_PER_TOKEN = 64
_MAX_CHARACTERS = 2**20  # A tokenizer needs about 75 bytes of memory for each character.
# These options leave the tokens of a text that fits as `count` first makes them.
_ONLY_CUT = {"add_special_tokens", "truncation", "max_length"}
_COUNTED_CHARACTERS = 200_000  # A refusal counts no further.


class VocabularyMismatch(IndexError):
    """The tokenizer does not belong to the model, which is not the caller's fault."""


class Tokenized(NamedTuple):
    """The tokens of an input that the model can take."""

    texts: list[str]  # These lack most of what the tokenizer would cut off anyway.
    row: Row
    uncut_tokens: int  # The tokens of those texts, before the tokenizer's own cut.

    @property
    def is_cut(self) -> bool:
        return self.tokens < self.uncut_tokens

    @property
    def tokens(self) -> int:
        return len(self.row["input_ids"])

    @property
    def blank_characters(self) -> int:
        """About how many characters have cost the tokenizer time, and given it no token."""
        return max(0, sum(map(len, self.texts)) - _MAX_CHARACTERS_PER_TOKEN * self.uncut_tokens)


class TokenCounter:
    """Holds texts to a model's limit, using the model's own tokenizer."""

    def __init__(self, tokenizer: Any, model: Any, limit: TokenLimit) -> None:
        self._tokenizer = tokenizer
        self.limit = limit
        self._has_token_types = bool(getattr(model.config, "type_vocab_size", 0))
        self.vocabulary_size = embedding_rows(model) or len(tokenizer)
        # A tokenizer truncates to this length, which is endless in many folders.
        tokenizer.model_max_length = min(tokenizer.model_max_length, limit.tokens)

    def ids(self, *texts: str, **options: Any) -> list[int]:
        ids: list[int] = self._tokenizer(*texts, **{**options, "verbose": False})["input_ids"]
        return ids

    def row(self, texts: Sequence[str], **options: Any) -> Row:
        """Tokenise a text or a pair. As a batch of one, a pair keeps an empty second text."""
        batch = self._tokenizer(*([text] for text in texts), **{**options, "verbose": False})
        return {name: column for name, (column,) in batch.items()}

    @contextlib.contextmanager
    def cutting_from(self, side: str | None) -> Iterator[None]:
        """Have truncation take the left or the right end off a text. None leaves the usual one."""
        usual = self._tokenizer.truncation_side
        self._tokenizer.truncation_side = side or usual
        try:
            yield
        finally:
            self._tokenizer.truncation_side = usual

    def count(
        self, texts: Sequence[str], options: Mapping[str, Any], advice: str = ASK_TO_TRUNCATE
    ) -> Tokenized:
        """Count a text or a pair as the tokenizer will with these options, or refuse it."""
        limit = self.limit.tokens
        if options.get("padding") == "max_length" and (options.get("max_length") or 0) > limit:
            raise self.limit.refusal(options["max_length"], "Lower max_length")
        if options.get("return_token_type_ids") and not self._has_token_types:
            raise BadRequest("This model has no token types. Leave out return_token_type_ids.")
        short = list(map(self.shorten, texts))
        row = self.row(short, add_special_tokens=options.get("add_special_tokens", True))
        uncut_tokens = len(row["input_ids"])
        cut_at = options.get("max_length") or self._tokenizer.model_max_length
        if options.keys() - _ONLY_CUT or uncut_tokens > cut_at:
            row = self.row(short, **options)
        ids = row["input_ids"]
        if len(ids) > limit:
            advice = "Lower max_length" if truncates(options) else advice
            raise self.refusal(texts, len(ids), advice)
        self.check_row(row)
        return Tokenized(short, row, uncut_tokens)

    def refusal(self, texts: Sequence[str], at_least: int, advice: str) -> BadRequest:
        """Make the error for an input that is too long."""
        return self.limit.refusal(self.whole_count(texts, at_least), advice)

    def whole_count(self, texts: Sequence[str], at_least: int = 0) -> str:
        """Say how many tokens an input has, exactly if that is quick to find out."""
        count = max(at_least, len(self.ids(*(text[:_COUNTED_CHARACTERS] for text in texts))))
        is_whole = all(len(text) <= _COUNTED_CHARACTERS for text in texts)
        return str(count) if is_whole else f"over {count}"

    def shorten(self, text: str, side: str | None = None) -> str:
        """Return a text, or else a part of it that is still well over the limit.

        The part is from the end that truncation keeps, so truncating it gives the same tokens.
        """
        enough = self.limit.tokens + _MARGIN
        size = enough * _AMPLE_CHARACTERS_PER_TOKEN
        longest = max(enough * _MAX_CHARACTERS_PER_TOKEN, _MAX_CHARACTERS)
        keeps_end = (side or self._tokenizer.truncation_side) == "left"
        while size < len(text):
            part = text[-size:] if keeps_end else text[:size]
            if len(self.ids(part)) > enough:
                return part
            if size == longest:
                raise BadRequest(
                    f"The text has over {longest} characters, and hardly a token among them. "
                    "Take out long runs of spaces, and of letters with no space between them."
                )
            size = min(size * 4, longest)
        return text

    def check_row(self, row: Row) -> None:
        """Raise for a row that an encoder cannot read."""
        if not row["input_ids"]:
            raise BadRequest("The text is empty, and this model needs at least one token.")
        self.check_ids(row["input_ids"])

    def check_ids(self, ids: Sequence[int]) -> None:
        """Raise for a token that the model has no embedding for, which would break a GPU."""
        if (largest := max(ids, default=0)) < self.vocabulary_size:
            return
        token = self._tokenizer.convert_ids_to_tokens(largest)
        if largest in self._special_ids():
            raise BadRequest(f"The model has no embedding for {token}. Take it out of the text.")
        raise VocabularyMismatch(self._mismatch(token))

    def check_vocabulary(self) -> None:
        """Refuse a tokenizer with ordinary tokens that the model has no embedding for.

        Sound models have special tokens of that kind, such as BART's <mask>.
        """
        beyond = set(range(self.vocabulary_size, len(self._tokenizer))) - self._special_ids()
        if beyond:
            raise ModelError(self._mismatch(self._tokenizer.convert_ids_to_tokens(min(beyond))))

    def _special_ids(self) -> set[int]:
        added = self._tokenizer.added_tokens_decoder
        return {*self._tokenizer.all_special_ids, *(id for id in added if added[id].special)}

    def _mismatch(self, token: str) -> str:
        return (
            f"The tokenizer has {len(self._tokenizer)} tokens, but the model has embeddings for "
            f"only {self.vocabulary_size}, and none for {token!r}. Save the tokenizer that it was "
            "trained with, or call resize_token_embeddings before you save the model."
        )


def truncates(parameters: Mapping[str, Any], default: bool = False) -> bool:
    """Whether these parameters ask for a long text to be cut."""
    return parameters.get("truncation", default) not in (None, False, "do_not_truncate")
