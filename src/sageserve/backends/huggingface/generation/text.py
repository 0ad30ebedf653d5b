"""Turns generated tokens into text as they come, with no half character and no stop string."""

import functools
import re
from collections.abc import Collection, Sequence
from typing import Any

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"  # Tokenizers write this for half of a character.
_MAX_CONTEXT = 8  # The first new token is decoded after so many of the prompt's.
_MAX_PENDING = 128  # After so many tokens that complete no character, their bytes are invalid.


class Vocabulary:
    """What a tokenizer's tokens spell. It only reads the tokenizer, so any thread may use it."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._size = len(tokenizer)  # A model may have more logits than there are tokens.
        self.special = special_tokens(tokenizer)
        # A token is spelt after this one, since a text's first token loses its space.
        self._anchor = [tokenizer.convert_tokens_to_ids("a") or 0]

    def special_in(self, texts: Collection[str]) -> list[int]:
        """Return the special tokens that any of these texts spell."""
        return [id for text in texts for id, name in self.special.items() if name in text]

    def decode(self, ids: Sequence[int]) -> str:
        known = [id for id in ids if id < self._size]
        return str(self._tokenizer.decode(known, clean_up_tokenization_spaces=False))

    def spelling(self, id: int) -> bytes:
        """Return a token's bytes within a text, which may be only a part of a character."""
        text = self.decode([*self._anchor, id]).removeprefix(self.decode(self._anchor))
        if _INCOMPLETE not in text:
            return text.encode()
        name = self._tokenizer.convert_ids_to_tokens(id)
        if byte := re.fullmatch("<0x([0-9A-F]{2})>", name):
            return bytes.fromhex(byte[1])
        alphabet = _byte_alphabet()
        if set(name) <= alphabet.keys():
            return bytes(alphabet[character] for character in name)
        return text.encode()


class Detokenizer:
    """Gives the new text for each token. Joined, the pieces are what `decode` gives for them all.

    A token's text depends on those before it, so each is decoded together with the latest few.
    """

    def __init__(
        self, vocabulary: Vocabulary, prompt: Sequence[int], shown: Collection[int]
    ) -> None:
        """Begin a text that continues a prompt. Special tokens are left out unless `shown`."""
        self._vocabulary = vocabulary
        self._hidden = vocabulary.special.keys() - set(shown)
        ids = [id for id in prompt[-_MAX_CONTEXT:] if id not in self._hidden]
        endings = (ids[start:] for start in range(len(ids) + 1))
        self._window = next(each for each in endings if _INCOMPLETE not in vocabulary.decode(each))
        # These count the window's tokens and its characters that have been given out.
        self._known, self._given = len(self._window), len(vocabulary.decode(self._window))

    def add(self, id: int) -> str:
        if id in self._hidden:
            return ""
        self._window.append(id)
        text = self._vocabulary.decode(self._window)
        is_whole = not text.endswith(_INCOMPLETE) or len(self._window) - self._known > _MAX_PENDING
        piece = (text if is_whole else text.rstrip(_INCOMPLETE))[self._given :]
        self._given += len(piece)
        if piece and is_whole:
            self._window = self._window[self._known :]
            self._known, self._given = len(self._window), len(self._vocabulary.decode(self._window))
        return piece


class StopFilter:
    """Passes text on up to the first of some strings, and holds back what may be its beginning."""

    def __init__(self, stops: Collection[str]) -> None:
        self._stops = stops
        self._held = ""
        self.has_stopped = False

    def add(self, piece: str) -> str:
        """Return the text that is now known to come before any stop string."""
        text = self._held + piece
        if self.has_stopped:
            end = 0
        elif (end := len(before_stop(text, self._stops))) < len(text):
            self.has_stopped = True
        else:
            first = max(len(text) - max(map(len, self._stops), default=0) + 1, 0)
            starts = (at for at in range(first, len(text)) if self._may_begin_stop(text[at:]))
            end = next(starts, len(text))
        self._held = text[end:]
        return text[:end]

    def rest(self) -> str:
        """Return what has been held back. After a stop, it begins with that string."""
        return self._held

    def _may_begin_stop(self, ending: str) -> bool:
        return any(stop.startswith(ending) for stop in self._stops)


def before_stop(text: str, stops: Collection[str]) -> str:
    """Cut a text before the first stop string in it, if it has one."""
    return text[: min((text.index(stop) for stop in stops if stop in text), default=None)]


def special_tokens(tokenizer: Any) -> dict[int, str]:
    """Return the text of each of a tokenizer's special tokens, by its id."""
    declared = set(tokenizer.all_special_ids)
    added = tokenizer.added_tokens_decoder.items()
    return {id: each.content for id, each in added if each.special or id in declared}


@functools.cache
def _byte_alphabet() -> dict[str, int]:
    """Map the characters in which a byte-level tokenizer names its tokens to their bytes."""
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    return {character: byte for byte, character in bytes_to_unicode().items()}
