"""Divides inputs among the calls of a model, so that little of its time goes to padding."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch


class CallBudget(NamedTuple):
    """The sizes at which one call of a model is efficient on a device."""

    tokens: int  # The most tokens in one call.
    call_cost: int  # The overhead of one call, as the tokens that take as long.
    span_tokens: int  # Packed inputs share a call of the attention kernel up to this many tokens.


def call_budget(device: torch.device) -> CallBudget:
    return CallBudget(1024, 24, 32) if device.type == "cpu" else CallBudget(8192, 1024, 1024)


def by_parameters(all_parameters: Iterable[Mapping[str, Any]]) -> Iterable[list[int]]:
    """Group the indexes of equal parameters. A long value that many share is read only once."""
    by_id: dict[int, int] = {}
    by_text: dict[str, int] = {}

    def number(value: Any) -> int:
        if id(value) not in by_id:
            by_id[id(value)] = by_text.setdefault(repr(value), len(by_text))
        return by_id[id(value)]

    groups = defaultdict(list)
    for index, parameters in enumerate(all_parameters):
        groups[frozenset((name, number(value)) for name, value in parameters.items())].append(index)
    return groups.values()


def by_length(lengths: list[int], call_cost: int, limit: int) -> Iterator[list[int]]:
    """Yield the cheapest groups of indexes, each of at most `limit` tokens with its padding.

    A group costs its tokens plus `call_cost`.
    """
    order = sorted(range(len(lengths)), key=lengths.__getitem__)
    best = [(0, 0)]  # For the n shortest inputs: their cost, and where their last group starts.
    for end, index in enumerate(order, 1):
        tokens = max(lengths[index], 1)
        starts = range(max(end - max(limit // tokens, 1), 0), end)
        best.append(min((best[at][0] + call_cost + tokens * (end - at), at) for at in starts))
    end = len(order)
    while end:
        yield order[best[end][1] : end]
        end = best[end][1]
