"""Readers that turn a reply into numbers, to be compared with the library's answer."""

import json
import math

from benchmarks.plan import Failed


def numbers(reply):
    """An array, in which a sentiment is one signed number, so that its label is checked too."""
    return json.loads(reply, object_hook=_signed_score)


def _signed_score(result):
    return {"POSITIVE": 1, "NEGATIVE": -1}.get(result.get("label"), 0) * result.get("score", 0)


def openai_embedding(reply):
    [item] = json.loads(reply)["data"]
    return item["embedding"]


def log_scores(reply):
    """A ranking's scores in the request's order. As logarithms, those near 0 are checked too."""
    ranking = json.loads(reply)
    scores = [item["score"] for item in ranking]
    if scores != sorted(scores, reverse=True):
        raise Failed(f"The ranking is not best first: {reply[:500]}")
    by_index = {item["index"]: item["score"] for item in ranking}
    return [math.log(by_index[index]) for index in range(len(ranking))]
