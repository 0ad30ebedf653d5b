"""Writes a chat as a model's tokens, in which only the template's own text can mark a turn."""

import functools
import itertools
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from sageserve.errors import BadRequest

_PRIVATE_USE = range(0xF0000, 0x110000)  # These characters stand in for others.
_OUR_KEYS = ("role",)  # Their values come from a fixed list.


class Chat(NamedTuple):
    """Messages and tools in the form that transformers' templates take."""

    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]] | None = None
    options: Mapping[str, Any] = {}


class ChatTemplate:
    """A tokenizer's template, and the *control tokens* with which it marks the turns."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self.source = str(tokenizer.chat_template)
        special = set(tokenizer.all_special_ids)
        # Some models mark their turns with added tokens that are not declared special.
        self._tokens = {
            token.content: (id, token)
            for id, token in tokenizer.added_tokens_decoder.items()
            if token.special or id in special or self._is_marker(token.content)
        }
        self._names = {id: name for name, (id, _) in self._tokens.items()}
        names = sorted(self._tokens, key=len, reverse=True)
        self._pattern = re.compile(f"({'|'.join(map(re.escape, names)) or '(?!)'})")

    def render(self, chat: Chat, asks_for_reply: bool = True) -> str:
        try:
            text = self._tokenizer.apply_chat_template(
                chat.messages,
                tools=chat.tools,
                add_generation_prompt=asks_for_reply,
                tokenize=False,
                **chat.options,
            )
        except Exception as error:  # A template may raise anything for a chat that it cannot write.
            raise BadRequest(
                f"The model's chat template cannot write these messages: {error!s:.300}",
                param="messages",
            ) from None
        return str(text)

    def encode(self, chat: Chat, text: str) -> list[int]:
        """Tokenise a chat that renders as `text`. What its messages spell stays text.

        The chat is rendered again with a character of each control token replaced in its messages,
        so that every such token that is left is the template's own.
        """
        stand_ins = self._stand_ins(text)
        messages = [
            {k: v if k in _OUR_KEYS else _translated(v, stand_ins) for k, v in message.items()}
            for message in chat.messages
        ]
        masked = chat._replace(messages=messages, tools=_translated(chat.tools, stand_ins))
        parts = self.split(self.render(masked))
        ids = self._ids(text)
        if [self._names[id] for id in ids if id in self._names] == parts[1::2]:
            return ids
        originals = {stand_in: original for original, stand_in in stand_ins.items()}
        return self._encode_parts([part.translate(originals) for part in parts])

    def split(self, text: str) -> list[str]:
        """Split a text at its control tokens, which are the parts with an odd index."""
        return self._pattern.split(text)

    def id_of(self, name: str) -> int:
        """Return the id of a control token."""
        return int(self._tokens[name][0])

    @functools.cached_property
    def drops_system(self) -> bool:
        """Whether the template leaves out a system message without a word."""
        text = "A probe of the system role"
        messages = [{"role": "system", "content": text}, {"role": "user", "content": "Hi"}]
        return text not in self.render(Chat(messages))

    def _is_marker(self, name: str) -> bool:
        return name in self.source and re.fullmatch(r"<.+>|\[.+\]", name) is not None

    def _stand_ins(self, text: str) -> dict[int, int]:
        """Map a character of each control token to one that is not in the text."""
        signs = {(re.findall(r"[^\w\s]", name) or name)[0] for name in self._tokens}
        used = set(text)
        unused = (code for code in _PRIVATE_USE if chr(code) not in used)
        if len(codes := list(itertools.islice(unused, len(signs)))) < len(signs):
            raise BadRequest("The messages hold every private-use character.", param="messages")
        return dict(zip(map(ord, signs), codes, strict=True))

    def _encode_parts(self, parts: list[str]) -> list[int]:
        """Tokenise what `split` has given, with the spaces that its control tokens swallow."""
        ids = []
        for index, part in enumerate(parts):
            if index % 2:
                ids.append(self.id_of(part))
                continue
            if index > 0 and self._tokens[parts[index - 1]][1].rstrip:
                part = part.lstrip()
            if index + 1 < len(parts) and self._tokens[parts[index + 1]][1].lstrip:
                part = part.rstrip()
            ids += self._as_text(part)
        return ids

    def _as_text(self, text: str) -> list[int]:
        """Tokenise a text into ordinary tokens alone."""
        ids = []
        for id in self._ids(text, split_special_tokens=True):
            name = self._names.get(id, "")
            if len(name) > 1 and id != self._tokenizer.unk_token_id:  # It is not declared special.
                ids += self._as_text(name[0]) + self._as_text(name[1:])
            else:
                ids.append(id)
        return ids

    def _ids(self, text: str, **options: Any) -> list[int]:
        encoding = self._tokenizer(text, add_special_tokens=False, verbose=False, **options)
        return list(encoding["input_ids"])


def _translated(value: Any, table: dict[int, int]) -> Any:
    """Replace characters in every text within a JSON value."""
    if isinstance(value, str):
        return value.translate(table)
    if isinstance(value, list):
        return [_translated(each, table) for each in value]
    if isinstance(value, dict):
        return {key.translate(table): _translated(each, table) for key, each in value.items()}
    return value
