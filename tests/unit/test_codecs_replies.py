import dataclasses
import datetime
import io
import json
import math
from collections import UserDict, namedtuple

import numpy as np
import pytest
import torch
from sagemaker_inference import encoder
from support.defaults import CSV, JSON, JSON_LINES, NPY, NPZ, bound, encode, request

from sageserve.backends.codecs.json_text import to_json
from sageserve.errors import NotAcceptable, SageserveError

SCORES = torch.tensor([[0.5, 1.5], [2.5, 3.5]])
LABELS = torch.tensor([7, 8])


@dataclasses.dataclass
class Output:
    scores: torch.Tensor
    labels: torch.Tensor


def load(body):
    return np.load(io.BytesIO(body), allow_pickle=True)


@pytest.mark.parametrize(
    "prediction",
    [
        torch.tensor([[0.1, 1e-5], [1e16, -math.inf]], requires_grad=True),
        torch.tensor([0.1, 2], dtype=torch.float16),
        torch.tensor([1, 2], dtype=torch.uint8),
        torch.tensor([True, False]),
        SCORES.T,
        np.array([[0.1, 2]], np.float32),
        np.array(["cat", "dog"]),
        np.array(["cat", 1], object),
        [1, 2.5],
        [["a", "b"], ["c", "d"]],
        (LABELS, LABELS),
    ],
)
def test_replies_match_the_sagemaker_toolkit(prediction):
    plain = prediction.tolist() if isinstance(prediction, torch.Tensor) else prediction
    assert json.loads(encode(prediction, JSON)) == json.loads(encoder.encode(plain, JSON))
    assert encode(prediction, CSV).decode() == encoder.encode(plain, CSV)
    assert encode(prediction, NPY) == encoder.encode(plain, NPY)


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ({"a": torch.tensor([math.nan, math.inf]), "b": None}, '{"a":[NaN,Infinity],"b":null}'),
        ([np.float32(0.5), np.float64("-inf"), np.int64(1)], "[0.5,-Infinity,1]"),
        (Output(SCORES[0], LABELS), '{"scores":[0.5,1.5],"labels":[7,8]}'),
        (UserDict(a=LABELS.to_sparse()), '{"a":[7,8]}'),
        (namedtuple("Pair", "a b")(LABELS, "x"), '[[7,8],"x"]'),
        ({1: 2**70}, f'{{"1":{2**70}}}'),
        ([datetime.date(2020, 1, 2), None], '["2020-01-02",null]'),
        ("text", '"text"'),
    ],
)
def test_json(value, expected):
    assert to_json(value).decode() == expected


def test_json_names_what_it_cannot_write():
    with pytest.raises(SageserveError, match=r"type bytes.*output_fn"):
        to_json({"a": b""})


@pytest.mark.parametrize("accept", [JSON, JSON_LINES, CSV])
@pytest.mark.parametrize("value", [(n for n in [1]), map(str, [1]), object(), b"x", print])
def test_no_reply_holds_an_objects_repr(value, accept):
    for prediction in (value, [value], {"a": [1, value]}, np.array([1, value], object)):
        with pytest.raises(SageserveError, match=f"type {type(value).__name__}"):
            encode(prediction, accept)


def test_values_with_a_text_of_their_own_stay_csv():
    row = [datetime.date(2020, 1, 2), None, np.float32(0.1), np.True_, np.str_("a"), "<b>"]
    assert encode([row], CSV) == b"2020-01-02,None,0.1,True,a,<b>\n"
    assert encode([np.datetime64("2020-01-02", "ns")], CSV).startswith(b"2020-01-02T")


def test_hugging_face_output_leaves_out_unset_fields():
    outputs = pytest.importorskip("transformers.utils.generic")

    @dataclasses.dataclass
    class Classified(outputs.ModelOutput):
        loss: torch.Tensor | None = None
        logits: torch.Tensor | None = None

    assert encode(Classified(logits=SCORES), JSON) == b'{"logits":[[0.5,1.5],[2.5,3.5]]}'
    assert encode(Classified(logits=SCORES), CSV) == b"0.5,1.5\n2.5,3.5\n"


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision(dtype):
    prediction = SCORES.to(dtype)
    assert json.loads(encode(prediction, JSON)) == SCORES.tolist()
    assert encode(prediction, CSV) == b"0.5,1.5\n2.5,3.5\n"
    assert load(encode(prediction, NPY)).dtype == np.float64
    assert load(encode([prediction], NPY)).tolist() == [SCORES.tolist()]


def test_tensor_pt_keeps_the_dtype():
    assert load(encode(SCORES, "tensor/pt")).dtype == np.float32


@pytest.mark.parametrize(
    ("prediction", "csv", "lines"),
    [
        (torch.tensor(1), "1\n", "1\n"),
        (LABELS, "7\n8\n", "7\n8\n"),
        (SCORES[None], "0.5,1.5,2.5,3.5\n", "[[0.5,1.5],[2.5,3.5]]\n"),
        ((SCORES, LABELS), "0.5,1.5,7\n2.5,3.5,8\n", "[[0.5,1.5],7]\n[[2.5,3.5],8]\n"),
        ((LABELS, LABELS + 2), "7,9\n8,10\n", "[7,9]\n[8,10]\n"),
        ({"a": LABELS, "b": ["x", "y"]}, "7,x\n8,y\n", '{"a":7,"b":"x"}\n{"a":8,"b":"y"}\n'),
        ([{"a": "x,y", "b": 0.5}], '"x,y",0.5\n', '{"a":"x,y","b":0.5}\n'),
        ({"a": 1, "b": LABELS}, "1,7,8\n", '{"a":1,"b":[7,8]}\n'),
        ("cat", "cat\n", '"cat"\n'),
    ],
)
def test_one_line_for_each_record(prediction, csv, lines):
    assert encode(prediction, CSV, batch_transform=True).decode() == csv
    assert encode(prediction, JSON_LINES, batch_transform=True).decode() == lines


@pytest.mark.parametrize("prediction", [LABELS, LABELS[None]])
def test_one_record_gets_one_line_even_without_a_row_axis(prediction):
    defaults = bound(None, batch_transform=True)
    assert defaults.write(prediction, CSV, one_record=True)[0] == b"7,8\n"
    assert defaults.write(prediction, JSON_LINES, one_record=True)[0] == b"[7,8]\n"


def test_only_a_single_line_of_a_batch_job_is_one_record():
    def is_one_record(body, content_type, batch_transform=True):
        backend = bound(None, batch_transform=batch_transform)
        backend.decode(record := request(body, content_type))
        return record.is_one_record

    assert is_one_record(b"1,2\r\n", CSV)
    assert not is_one_record(b"1\n2", CSV)
    assert not is_one_record(b"[[1],[2]]", JSON)
    assert not is_one_record(b"1,2", CSV, batch_transform=False)


def test_several_outputs_as_numpy():
    assert load(encode(Output(SCORES, LABELS), NPZ))["labels"].tolist() == [7, 8]
    assert load(encode((SCORES, LABELS), NPZ))["arr_0"].dtype == np.float32
    assert load(encode({"a": LABELS}, NPY)).item()["a"].tolist() == [7, 8]
    assert load(encode((SCORES, LABELS), NPY))[1].tolist() == [7, 8]
    with pytest.raises(NotAcceptable, match="application/json"):
        encode([{"a": 1}], NPZ)
