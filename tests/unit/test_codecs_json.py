import json
import math
import random

import pytest
import torch
from support.defaults import JSON, JSON_LINES, for_model, for_script, random_array

from sageserve.errors import BadRequest


@pytest.mark.parametrize("body", ["[[1, 2]]", "[0.5, 1]", "[true, false]", "3", "[]", "[[]]"])
def test_script_gets_float32(body):
    tensor = for_script(body, JSON)
    assert (tensor.dtype, tensor.tolist()) == (torch.float32, json.loads(body))


@pytest.mark.parametrize(
    "value",
    [
        {"inputs": [[1, 2]]},
        ["1", "2"],
        [1, None],
        [[1], [2, 3]],
        [[1], 2],
        "text",
        None,
        {"id": 2**70 + 1},
        [-(2**63) - 1, "a"],
        [10**400],
    ],
)
def test_script_gets_anything_else_as_parsed(value):
    assert for_script(json.dumps(value), JSON) == value


def test_nan_and_infinity():
    values = for_script(b"[NaN, Infinity, -Infinity]", JSON).tolist()
    assert math.isnan(values[0]) and values[1:] == [math.inf, -math.inf]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize(("body", "content_type"), [("[[1]]", JSON), ("[1]\r\n", JSON_LINES)])
def test_unicode_encodings(encoding, body, content_type):
    assert for_script(body.encode(encoding), content_type).tolist() == [[1]]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (b"[1,\n2,]", "line 2, column"),
        (b"[1]\n[2]", "application/jsonlines"),
        (b'["\xe9"]', "not valid utf-8 at byte 2"),
        (b"[" * 100_000, "nested too deeply"),
        (b"[" * 40 + b"1" + b"]" * 40, "at most 32 dimensions"),
        (b"[" + b"1" * 5000 + b"]", "too many digits"),
        (b"[[1], [2, 3]]", "rows of equal length"),
        (b"[1, null]", "no strings or nulls"),
        (b'["1"]', "no strings or nulls"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_json_names_the_cause(body, message):
    with pytest.raises(BadRequest, match=message):
        for_model(body, JSON)


@pytest.mark.parametrize("first", ["x" * 10**6, [0] * 10**5], ids=["string", "row"])
def test_one_long_item_does_not_set_the_size_of_all(first):
    value = [first, *[first[:0]] * 10**5]
    assert for_script(json.dumps(value), JSON) == value


def test_lines_split_only_at_line_ends():
    body = '{"a": "x\u2028y"}\r\n\n\ufeff{"a": "z"}\n'
    assert for_script(body, JSON_LINES) == [{"a": "x\u2028y"}, {"a": "z"}]


def test_bad_line_is_named():
    with pytest.raises(BadRequest, match="line 3"):
        for_script("[1]\n\n[2\n[3]", JSON_LINES)


def test_batch_transform_never_skips_a_line():
    assert len(for_script("[1]\n[2]\n", JSON_LINES, batch_transform=True)) == 2
    with pytest.raises(BadRequest, match=r"Line 2 is blank.*joined output"):
        for_script("[1]\n\n[2]", JSON_LINES, batch_transform=True)


def test_any_array_arrives_exactly():
    rng = random.Random(0)
    for _ in range(200):
        rows = random_array(rng, rng.randint(1, 4)).tolist()
        assert for_model(json.dumps(rows, indent=rng.choice((None, 1))), JSON).tolist() == rows
        lines = rng.choice(("\n", "\r\n", "\n\n")).join(map(json.dumps, rows))
        assert for_model(lines, JSON_LINES).tolist() == rows


@pytest.mark.parametrize("lines", [[2**70 + 1, "a"], [{"id": -(2**63) - 1}], ["\ud800", None]])
def test_lines_hold_all_that_the_standard_library_writes(lines):
    assert for_script("\n".join(map(json.dumps, lines)), JSON_LINES) == lines
