"""The text of one sequence, as its request reads it."""

from collections import deque
from collections.abc import Collection, Sequence
from typing import NamedTuple

from sageserve.backends.huggingface.generation.sequence import FinishReason, Token
from sageserve.backends.huggingface.generation.text import Detokenizer, StopFilter


class PlacedToken(NamedTuple):
    """A token with its place in the text."""

    token: Token
    offset: int  # Where its text begins in that of its choice.


class Delta(NamedTuple):
    """What one token adds to a choice, which a stream sends as one chunk."""

    text: str
    number: int = 0  # The choice's place among all those of its request.
    tokens: Sequence[PlacedToken] = ()  # The tokens whose text has now been given.
    finish_reason: FinishReason | None = None


class GeneratedChoice:
    """Collects a sequence's tokens, and ends its text before the first stop string."""

    def __init__(self, number: int, detokenizer: Detokenizer, stops: Collection[str]) -> None:
        self.number = number
        self.tokens: list[Token] = []  # These include an end token, and those of a stop string.
        self.finish_reason: FinishReason | None = None
        self._detokenizer = detokenizer
        self._filter = StopFilter(stops)
        self._pieces: list[str] = []
        self._given: list[PlacedToken] = []
        self._held: deque[tuple[PlacedToken, int]] = deque()  # Each token, and where it ends.
        self._decoded_length = self._given_length = 0

    @property
    def whole(self) -> Delta:
        """All of the deltas in one."""
        return Delta("".join(self._pieces), self.number, self._given, self.finish_reason)

    def add(self, token: Token) -> Delta:
        self.tokens.append(token)
        text = ""
        if token.finish_reason is not FinishReason.END_TOKEN:
            piece, start = self._detokenizer.add(token.id), self._decoded_length
            self._decoded_length += len(piece)
            self._held.append((PlacedToken(token, start), max(self._decoded_length, start + 1)))
            text = self._filter.add(piece)
        if self._filter.has_stopped:
            self.finish_reason = FinishReason.STOP
        elif token.finish_reason:
            self.finish_reason, text = token.finish_reason, text + self._filter.rest()
        self._pieces.append(text)
        self._given_length += len(text)
        return Delta(text, self.number, self._release_tokens(), self.finish_reason)

    def _release_tokens(self) -> list[PlacedToken]:
        """Give out the tokens whose text is all given, so that none shows a part of a stop."""
        is_all = self.finish_reason and not self._filter.has_stopped
        released = []
        while self._held and (is_all or self._held[0][1] <= self._given_length):
            released.append(self._held.popleft()[0])
        self._given += released
        return released
