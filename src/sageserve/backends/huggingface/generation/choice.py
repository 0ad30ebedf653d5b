"""The text of one sequence, as its request reads it."""

from collections import deque
from collections.abc import Collection, Sequence
from typing import NamedTuple

from sageserve.backends.huggingface.generation.sequence import Ending, Token
from sageserve.backends.huggingface.generation.text import Detokenizer, StopFilter


class PlacedToken(NamedTuple):
    token: Token
    offset: int  # Where its text begins in that of its choice.


class Delta(NamedTuple):
    """What a choice has gained."""

    text: str
    number: int = 0  # The choice's place among all those of its request.
    tokens: Sequence[PlacedToken] = ()  # The tokens whose text has now been given.
    ending: Ending | None = None


class Choice:
    """Collects a sequence's tokens, and ends its text before the first stop string."""

    def __init__(self, number: int, detokenizer: Detokenizer, stops: Collection[str]) -> None:
        self.number = number
        self.tokens: list[Token] = []  # These include an end token, and those of a stop string.
        self.ending: Ending | None = None
        self._detokenizer = detokenizer
        self._filter = StopFilter(stops)
        self._pieces: list[str] = []
        self._given: list[PlacedToken] = []
        self._held: deque[tuple[PlacedToken, int]] = deque()  # Each token, and where it ends.
        self._decoded_length = self._given_length = 0

    @property
    def whole(self) -> Delta:
        """All of the deltas in one."""
        return Delta("".join(self._pieces), self.number, self._given, self.ending)

    def add(self, token: Token) -> Delta:
        self.tokens.append(token)
        text = ""
        if token.ending is not Ending.END_TOKEN:
            piece, start = self._detokenizer.add(token.id), self._decoded_length
            self._decoded_length += len(piece)
            self._held.append((PlacedToken(token, start), max(self._decoded_length, start + 1)))
            text = self._filter.add(piece)
        if self._filter.has_stopped:
            self.ending = Ending.STOP
        elif token.ending:
            self.ending, text = token.ending, text + self._filter.rest()
        self._pieces.append(text)
        self._given_length += len(text)
        return Delta(text, self.number, self._release_tokens(), self.ending)

    def _release_tokens(self) -> list[PlacedToken]:
        """Give out the tokens whose text is all given, so that none shows a part of a stop."""
        is_all = self.ending and not self._filter.has_stopped
        released = []
        while self._held and (is_all or self._held[0][1] <= self._given_length):
            released.append(self._held.popleft()[0])
        self._given += released
        return released
