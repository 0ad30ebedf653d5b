"""The Hugging Face defaults' bodies, and their grouping by length."""

import base64
import io
import json
import random

import numpy as np
import pytest
from PIL import Image

from sageserve.errors import BadRequest, NotAcceptable
from sageserve.handler.defaults.huggingface.bodies import decode, encode
from sageserve.handler.defaults.huggingface.grouping import by_length
from sageserve.handler.options import Options


def written(prediction, accept):
    return encode(prediction, accept, "application/json")[0]


@pytest.mark.parametrize(
    "body",
    [
        b'inputs\n"a, b"\n007\n',
        b'\xef\xbb\xbf Inputs \r\n"a, b"\r\n\r\n007\r\n\r\n',
        b'id, inputs\n1, "a, b"\n2, 007\n,\n',
        b"id;inputs\r1;a, b\r2;007",
        "inputs\tid\na, b\t1\n007\t2".encode("utf-16"),
    ],
)
def test_csv_in_any_usual_spelling(body):
    assert decode(body, "text/csv", Options()) == {"inputs": ["a, b", "007"]}


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"good\nbad", "must name the columns"),
        (b"inputs,inputs\na,b", "each once"),
        (b"inputs\nfine\ngood, but late", "Line 3 .* 2 cells"),
        (b'inputs\n"open\nbad', "Line 3"),
    ],
)
def test_a_csv_that_would_lose_text_is_refused(body, cause):
    with pytest.raises(BadRequest, match=cause):
        decode(body, "text/csv", Options())


def test_results_as_csv():
    found = [{"label": "a,b", "score": np.float32(0.5), "box": {"x": 1}}]
    assert written(found, "text/csv") == b'label,score,box\r\n"a,b",0.5,"{""x"":1}"\r\n'
    assert written([[0.5, 1.5], [2.5, 3.5]], "text/csv") == b"0.5,1.5\n2.5,3.5\n"
    with pytest.raises(NotAcceptable):
        written([found * 2, found], "text/csv")


def test_an_image_in_a_result_is_a_png():
    mask = Image.new("L", (3, 2), 255)
    encoded = json.loads(written([{"mask": mask}], "*/*"))[0]["mask"]
    for data in (base64.b64decode(encoded), written(mask, "image/png")):
        assert Image.open(io.BytesIO(data), formats=["PNG"]).tobytes() == mask.tobytes()


@pytest.mark.parametrize("seed", range(20))
def test_groups_hold_each_input_once_and_keep_to_their_size(seed):
    chance = random.Random(seed)
    lengths = [chance.randint(1, chance.choice([10, 600])) for _ in range(chance.randint(1, 80))]
    groups = list(by_length(lengths, 2, 32, 512))
    assert sorted(index for group in groups for index in group) == list(range(len(lengths)))
    for sizes in ([lengths[index] for index in group] for group in groups if len(group) > 1):
        assert 2 * max(sizes) * len(sizes) <= 512
        assert 2 * (max(sizes) * len(sizes) - sum(sizes)) <= 32 * (len(sizes) - 1)
