"""OpenAI's format for embeddings."""

import base64
from typing import Any

import numpy as np

from sageserve.backends.huggingface.formats.interface import (
    CLIENT_KEYS,
    BodyFormat,
    Record,
    given_keys,
    has_toolkits_input,
    is_token_ids,
    nonempty_list,
)
from sageserve.backends.huggingface.runner import RawInput
from sageserve.backends.huggingface.tasks.embedding import SentenceEmbedding, TokenIds
from sageserve.backends.huggingface.tasks.interface import Task
from sageserve.backends.huggingface.tasks.parameters import read_parameters, word
from sageserve.errors import BadRequest
from sageserve.protocol.frames import EMBEDDINGS


class EmbeddingsFormat(BodyFormat):
    """Takes `input`, with the task's own parameters beside it."""

    route = EMBEDDINGS

    def __init__(self, task: Task, model_name: str) -> None:
        self._task = task
        self._model_name = model_name
        self._keys = {**task.parameter_types, **CLIENT_KEYS}
        self._keys["encoding_format"] = word("float", "base64")
        if not isinstance(task, SentenceEmbedding):
            self.unsupported_reason = (
                f'"input" asks for embeddings, but the model is loaded for {task.name}. Put the '
                'text under "inputs". A sentence-transformers model gives embeddings with no '
                "HF_TASK, or with sentence-similarity."
            )

    def recognizes(self, data: Any) -> bool:
        keys = given_keys(data)
        return "input" in keys and not has_toolkits_input(keys, self._task)

    def read(self, data: Any, place: str) -> Record:
        others = given_keys(data)
        if (given := others.pop("input", None)) is None:
            raise BadRequest('The request has no "input". Send such as {"input": "Some text"}.')
        parameters = read_parameters(others, self._keys, "An embeddings request")
        name = parameters.pop("model", None) or self._model_name
        is_binary = parameters.pop("encoding_format", None) == "base64"
        parameters = self._task.resolve(parameters)

        def reply(vectors: list[Any], tokens: int) -> dict[str, Any]:
            values = map(_in_base64, vectors) if is_binary else vectors
            return {
                "object": "list",
                "model": name,
                "data": [
                    {"object": "embedding", "index": index, "embedding": value}
                    for index, value in enumerate(values)
                ],
                "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
            }

        if isinstance(given, str) or is_token_ids(given):
            return Record([RawInput(_input(given), parameters, place)], reply)
        entries = [
            RawInput(_input(value), parameters, f"{place}Input {number}: ")
            for number, value in enumerate(nonempty_list(given, "input", '["Some text"]'), 1)
        ]
        return Record(entries, reply)


def _input(value: Any) -> Any:
    if is_token_ids(value):
        return TokenIds(value)
    if not isinstance(value, str):
        raise BadRequest(f"input holds {value!r:.100}, which is not a text. Send only texts.")
    return value


def _in_base64(vector: list[float]) -> str:
    return base64.b64encode(np.array(vector, "<f4").tobytes()).decode()
