"""The formats for reranking: TEI's, Cohere's and LangChain's."""

import functools
import uuid
from collections.abc import Mapping
from typing import Any

import torch

from sageserve.backends.huggingface.formats.interface import (
    CLIENT_KEYS,
    BodyFormat,
    Record,
    given_keys,
    has_toolkits_input,
    nonempty_list,
)
from sageserve.backends.huggingface.runner import RawInput
from sageserve.backends.huggingface.tasks import parameters as types
from sageserve.backends.huggingface.tasks.interface import Parameters, Task
from sageserve.backends.huggingface.tasks.parameters import FLAG, ParameterType, read_parameters
from sageserve.backends.huggingface.tasks.ranking import Pair, Ranking
from sageserve.errors import BadRequest
from sageserve.protocol.frames import RERANK

_SHARED = {"truncate": FLAG, "truncation_direction": types.DIRECTION, **CLIENT_KEYS}
_RANKED = {"top_n": types.integer(1), "raw_scores": FLAG, **_SHARED}
# The key of the passages tells the formats apart. Each format has these options.
_OPTIONS: dict[str, Mapping[str, ParameterType]] = {
    "texts": {"return_text": FLAG, **_RANKED},
    "documents": {
        "return_documents": FLAG,
        "api_version": types.unused(types.integer(1)),
        "rank_fields": types.refused("only a document's text is read", ["text"]),
        "max_chunks_per_doc": types.refused("a document is read as one chunk", 1),
        "max_tokens_per_doc": types.refused("a pair is cut at the model's own length"),
        **_RANKED,
    },
    "text_pairs": _SHARED,
}
_EXAMPLE = {"query": "Where is the bridge?", "texts": ["It is raining.", "It is in Cologne."]}


class RerankFormat(BodyFormat):
    """Scores passages against a query, with a classifier that has one label."""

    route = RERANK

    def __init__(self, task: Task, model_name: str) -> None:
        self._task = task
        self._model_name = model_name
        if isinstance(task, Ranking):
            self.unsupported_reason = task.cross_encoding.unsupported_reason
            self._activation = task.cross_encoding.activation
        else:
            self.unsupported_reason = (
                f"This {task.name} model cannot rerank, which takes a classifier with one label. "
                'Put its texts under "inputs", or serve a cross-encoder.'
            )

    def recognizes(self, data: Any) -> bool:
        keys = given_keys(data).keys()
        if isinstance(self._task, Ranking) and keys.isdisjoint(("inputs", "text_pair")):
            # A body with `query` and `text` is refused here, since the toolkit's format would
            # score the text by itself.
            return "query" in keys or ("text" not in keys and not keys.isdisjoint(_OPTIONS))
        is_rerank = "query" in keys or "text_pairs" in keys
        return is_rerank and not has_toolkits_input(keys, self._task)

    def example(self) -> dict[str, Any]:
        return _EXAMPLE

    def read(self, data: Any, place: str) -> Record:
        body = given_keys(data)
        truncation = body.pop("truncation", None)  # Embeddings take this name too.
        if truncation is not None and body.setdefault("truncate", truncation) != truncation:
            raise BadRequest("truncate and truncation contradict each other. Give only one.")
        if len(keys := body.keys() & _OPTIONS) != 1:
            raise BadRequest(
                'To rerank, send "query" with either "texts" or "documents", or else "text_pairs". '
                'For example: {"query": "A question", "texts": ["A passage"]}.'
            )
        (key,) = keys
        if key == "text_pairs":
            given = nonempty_list(body.pop(key), key, '[["A question", "A text"]]')
            pairs = [_pair(each) for each in given]
        else:
            if not isinstance(query := body.pop("query", None), str):
                raise BadRequest(f"query is {query!r:.100}, but it must be a text.")
            passages = nonempty_list(body.pop(key), key, '["A passage"]')
            pairs = [Pair(query, _passage(each, key)) for each in passages]
        options = read_parameters(body, _OPTIONS[key], f'A request with "{key}"')
        entries = [
            RawInput(pair, options, f"{place}Pair {number}: ")
            for number, pair in enumerate(pairs, 1)
        ]
        replies = {"texts": self._tei, "documents": self._cohere, "text_pairs": self._langchain}
        return Record(entries, functools.partial(replies[key], pairs, options))

    def _tei(self, pairs: list[Pair], options: Parameters, logits: list[float], _: int) -> Any:
        results: list[dict[str, Any]] = []
        for index, score in _best_first(logits, options):
            results.append({"index": index, "score": score})
            if options.get("return_text"):
                results[-1]["text"] = pairs[index].passage
        return results

    def _cohere(
        self, pairs: list[Pair], options: Parameters, logits: list[float], tokens: int
    ) -> Any:
        results: list[dict[str, Any]] = []
        for index, score in _best_first(logits, options):
            results.append({"index": index, "relevance_score": score})
            if options.get("return_documents", True):
                results[-1]["document"] = {"text": pairs[index].passage}
        return {
            "id": f"rerank-{uuid.uuid4().hex}",
            "model": options.get("model") or self._model_name,
            "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
            "results": results,
        }

    def _langchain(
        self, pairs: list[Pair], options: Parameters, logits: list[float], _: int
    ) -> Any:
        return {"scores": self._activation(torch.tensor(logits)[:, None])[:, 0].tolist()}


def _best_first(logits: list[float], options: Parameters) -> list[tuple[int, float]]:
    """List the indexes and scores to report. Logits give the order, as a sigmoid may round to 1."""
    scores = logits if options.get("raw_scores") else torch.tensor(logits).sigmoid().tolist()
    order = sorted(range(len(logits)), key=logits.__getitem__, reverse=True)
    return [(index, scores[index]) for index in order[: options.get("top_n")]]


def _passage(value: Any, key: str) -> str:
    text = value.get("text") if isinstance(value, dict) else value
    if not isinstance(text, str):
        raise BadRequest(f'{key} holds {value!r:.100}. Send texts, or objects with a "text".')
    return text


def _pair(value: Any) -> Pair:
    if not (isinstance(value, list) and len(value) == 2 and all(type(x) is str for x in value)):
        raise BadRequest(f"text_pairs holds {value!r:.100}. Send a query and a text in each pair.")
    return Pair(*value)
