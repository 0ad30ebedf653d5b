"""Writes a chat as a model's tokens, in which only the template's own text can mark a turn."""

import contextlib
import functools
import itertools
import re
import secrets
from collections.abc import Mapping
from typing import Any, NamedTuple

from sageserve.backends.huggingface.generation.text import special_tokens
from sageserve.errors import BadRequest

_PRIVATE_USE = range(0xF0000, 0x110000)  # These characters stand in for others.
# A reply holds these marks, which begin no turn. So they stay tokens when a caller sends it back.
_THOUGHT_MARKS = ("<think>", "</think>")
_BRACKETED = re.compile(r"<+[^<>\s]+>+|\[[^][\s]+\]")
_PUNCTUATION = re.compile(r"[^\w\s]")


class Chat(NamedTuple):
    """Messages and tools in the form that transformers' templates take."""

    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]] | None = None
    options: Mapping[str, Any] = {}  # These go to `apply_chat_template`.
    # The assistant's messages are as the model wrote them, so their control tokens stay tokens.
    has_raw_replies: bool = False


class ChatTemplate:
    """A tokenizer's template, and the *control tokens* with which it marks the turns."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self.source = str(tokenizer.chat_template)
        special = special_tokens(tokenizer)
        # Some models mark their turns with added tokens that are not declared special.
        self._tokens = {
            token.content: id
            for id, token in tokenizer.added_tokens_decoder.items()
            if id in special or self._is_marker(token.content)
        }
        self._names = {id: name for name, id in self._tokens.items()}
        names = sorted(self._tokens, key=len, reverse=True)
        self._pattern = re.compile(f"({'|'.join(map(re.escape, names)) or '(?!)'})")

    def render(self, chat: Chat) -> str:
        """Write a chat as text, which asks for a reply unless the chat's options say otherwise."""
        options = {"add_generation_prompt": True, **chat.options, "tokenize": False}
        try:
            text = self._tokenizer.apply_chat_template(chat.messages, tools=chat.tools, **options)
        except Exception as error:  # A template may raise anything for a chat that it cannot write.
            raise BadRequest(
                f"The model's chat template cannot write these messages: {error!s:.300}",
                param="messages",
            ) from None
        return str(text)

    def encode(self, chat: Chat, text: str) -> list[int]:
        """Tokenise a chat that renders as `text`. What its messages spell stays text.

        The chat is rendered again with a character of each marker replaced in its messages, so that
        every marker that is left is the template's own. A marker that is plain text has no other
        spelling in tokens, so a message that holds one is refused.
        """
        stand_ins = self._stand_ins(text)
        masked = self.render(_masked(chat, stand_ins))
        for marker in self._plain_markers:
            if text.count(marker) > masked.count(marker):
                raise BadRequest(
                    f"A message holds {marker!r}, with which the model's chat template marks a "
                    "turn, so the model would take it for one. Take it out of the message.",
                    param="messages",
                )
        parts, ids = self.split(masked), self._ids(text)
        if [self._names[id] for id in ids if id in self._names] == parts[1::2]:
            return ids
        originals = {stand_in: original for original, stand_in in stand_ins.items()}
        return self._encode_parts([part.translate(originals) for part in parts])

    def split(self, text: str) -> list[str]:
        """Split a text at its control tokens, which are the parts with an odd index."""
        return self._pattern.split(text)

    def id_of(self, name: str) -> int:
        """Return the id of a control token."""
        return int(self._tokens[name])

    @property
    def thought_tokens(self) -> list[int]:
        """The ids of the control tokens around a model's thoughts, if it has such."""
        return [self.id_of(name) for name in _THOUGHT_MARKS if name in self._tokens]

    def mentions(self, word: str) -> bool:
        """Whether the template's code has this word as a whole string, such as a role."""
        return f"'{word}'" in self.source or f'"{word}"' in self.source

    def left_out(self, chat: Chat) -> int | None:
        """Return the index of an instruction that the template would leave out without a word.

        Some take only the first system message, or only one in a chat that ends with the user.
        """
        probes = {
            index: f"(probe {secrets.token_hex(4)})"
            for index, message in enumerate(chat.messages)
            if message["role"] in ("system", "developer") and message["content"].strip()
        }
        if not probes:
            return None
        messages = [
            message | {"content": probes[index]} if index in probes else message
            for index, message in enumerate(chat.messages)
        ]
        shown = set(re.findall(r"\(probe \w+\)", self.render(chat._replace(messages=messages))))
        return next((index for index, probe in probes.items() if probe not in shown), None)

    def _is_marker(self, name: str) -> bool:
        return name in self.source and re.fullmatch(r"<.+>|\[.+\]", name) is not None

    @functools.cached_property
    def _plain_markers(self) -> list[str]:
        """The words that mark a turn and are no tokens of their own, such as Llama 2's [/INST]."""
        probe, markers = "(probe)", set()
        for roles in (("user", "assistant", "user"), ("system", "user")):
            with contextlib.suppress(BadRequest):  # Some templates take no system message.
                text = self.render(Chat([{"role": role, "content": probe} for role in roles]))
                for boundary in text.split(probe)[1:-1]:
                    plain = self.split(boundary)[::2]
                    markers.update(_BRACKETED.findall(" ".join(plain)))
                    if len(plain) == 1:  # No control token keeps a message from spelling all of it.
                        markers.add(boundary.strip())
        # A bare word or a bare sign would be found in ordinary messages.
        return sorted(
            marker
            for marker in markers.difference(_THOUGHT_MARKS)
            if _PUNCTUATION.search(marker) and any(map(str.isalpha, marker))
        )

    def _stand_ins(self, text: str) -> dict[int, int]:
        """Map a character of each marker to one that is not in the text."""
        markers = (*self._tokens, *self._plain_markers)
        signs = {(_PUNCTUATION.findall(marker) or marker)[0] for marker in markers}
        used = set(text)
        unused = (code for code in _PRIVATE_USE if chr(code) not in used)
        if len(codes := list(itertools.islice(unused, len(signs)))) < len(signs):
            raise BadRequest("The messages hold every private-use character.", param="messages")
        return dict(zip(map(ord, signs), codes, strict=True))

    def _encode_parts(self, parts: list[str]) -> list[int]:
        """Tokenise what `split` has given.

        A text's tokens may depend on the control tokens beside it, so it is read between those.
        """
        ids = []
        for index in range(0, len(parts), 2):
            before, after = parts[index - 1 : index] if index else [], parts[index + 1 : index + 2]
            read = self._ids("".join([*before, parts[index], *after]))
            own = read[len(before) : len(read) - len(after)]
            ids += own if self._names.keys().isdisjoint(own) else self._as_text(parts[index])
            ids += map(self.id_of, after)
        return ids

    def _as_text(self, text: str) -> list[int]:
        """Tokenise a text into ordinary tokens alone."""
        ids = []
        for id in self._ids(text, split_special_tokens=True):
            name = self._names.get(id, "")
            # The tokenizer still matches a control token that is not declared special.
            if len(name) > 1 and id != self._tokenizer.unk_token_id:
                ids += self._as_text(name[0]) + self._as_text(name[1:])
            else:
                ids.append(id)
        return ids

    def _ids(self, text: str, **options: Any) -> list[int]:
        encoding = self._tokenizer(text, add_special_tokens=False, verbose=False, **options)
        return list(encoding["input_ids"])


def _masked(chat: Chat, table: dict[int, int]) -> Chat:
    """Replace characters in all that a caller has written freely in a chat."""
    messages = []
    for message in chat.messages:
        masked = {key: _translated(value, table) for key, value in message.items()}
        masked["role"] = message["role"]
        if message["role"] == "assistant" and chat.has_raw_replies:
            masked["content"] = message["content"]
        elif message["role"] == "assistant":
            for mark in _THOUGHT_MARKS:
                masked["content"] = masked["content"].replace(mark.translate(table), mark)
        messages.append(masked)
    options = {name: _translated(value, table) for name, value in chat.options.items()}
    return Chat(messages, _translated(chat.tools, table), options)


def _translated(value: Any, table: dict[int, int]) -> Any:
    """Replace characters in every text within a JSON value."""
    if isinstance(value, str):
        return value.translate(table)
    if isinstance(value, list):
        return [_translated(each, table) for each in value]
    if isinstance(value, dict):
        return {key.translate(table): _translated(each, table) for key, each in value.items()}
    return value
