"""A table in JSON has a quick reader of its own, which must agree with the general one."""

import codecs
import json
import random

import pytest
import torch
from support.defaults import JSON, bound
from torch import nn

from sageserve.errors import BadRequest


class Listed(nn.Module):
    def forward(self, rows: list[list[float]]):
        return rows


class Two(nn.Module):
    def forward(self, left, right):
        return left + right


# With whether the quick reader applies.
DEFAULTS = {
    "floats": (lambda: bound(nn.Linear(2, 2)), True),
    "a function": (lambda: bound(lambda rows: rows), True),
    "a script's predict_fn": (lambda: bound(None, default_predict=False), True),
    "doubles": (lambda: bound(nn.Linear(2, 2).double()), False),
    "ids": (lambda: bound(nn.Embedding(3, 2)), False),
    "a chosen type": (lambda: bound(nn.Linear(2, 2), input_dtype="int64"), False),
    "lists": (lambda: bound(Listed()), False),
    "two inputs": (lambda: bound(Two()), False),
    "named columns": (lambda: bound(nn.Linear(2, 2), csv_columns=("a", "b")), False),
}
NUMBERS = [0, 1, -7, 0.1, -0.0, 1e-50, 1e300, 2**24 + 1, 2**70]
ODD = [True, None, "2", "", [], [1], {}, float("nan"), 10**400]


def random_body(chance):
    def cell():
        return chance.choice(ODD if chance.random() < 0.05 else NUMBERS)

    rows = [[cell(), cell()] for _ in range(chance.randrange(1, 4))]
    if chance.random() < 0.2:
        rows.append(chance.choice([[1], [1, 2, 3], "12", {"a": 1, "b": 2}, 5, None]))
    text = json.dumps(rows, indent=chance.choice([None, 1]))
    return (text + chance.choice([""] * 20 + ["\n", "]", ",[[1,2]]"])).encode()


def outcome(defaults, body):
    try:
        data = defaults.read(body, JSON)
    except BadRequest as error:
        return str(error)
    return repr((data.dtype, data.tolist()) if torch.is_tensor(data) else data)


@pytest.mark.parametrize("name", DEFAULTS)
def test_a_table_is_read_as_the_general_reader_would(name):
    make, is_quick = DEFAULTS[name]
    chance, defaults = random.Random(3), make()
    assert bool(defaults.read_tables([b"[[1, 2]]"], JSON)) is is_quick
    for body in (random_body(chance) for _ in range(500)):
        assert outcome(defaults, body) == outcome(defaults, codecs.BOM_UTF8 + body), body
