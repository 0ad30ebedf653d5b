"""The Hugging Face defaults' bodies, and their grouping by length."""

import base64
import io
import json
import random
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support.defaults import request

from sageserve.backends.huggingface.backend import HuggingFaceBackend
from sageserve.backends.huggingface.bodies import decode, encode
from sageserve.backends.huggingface.grouping import by_length
from sageserve.backends.interface import ModelSetup
from sageserve.config.settings import Settings
from sageserve.errors import BadRequest, NotAcceptable
from sageserve.models.source import HUGGINGFACE, may_load_model, needs_huggingface


def written(prediction, accept):
    return encode(prediction, accept, "application/json")[0]


@pytest.mark.parametrize(
    "body",
    [
        b'inputs\n"a, b"\n007\n',
        b'\xef\xbb\xbf Inputs \r\n"a, b"\r\n\r\n007\r\n\r\n',
        b'id, inputs\n1, "a, b"\n2, 007\n,\n',
        b'inputs\n"a, b"\n  \n\t\n007\n \t\n',
        b"id;inputs\r1;a, b\r2;007",
        "inputs\tid\na, b\t1\n007\t2".encode("utf-16"),
    ],
)
def test_csv_in_any_usual_spelling(body):
    assert decode(body, "text/csv", Settings()) == {"inputs": ["a, b", "007"]}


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
        decode(body, "text/csv", Settings())


def test_an_empty_text_in_csv_is_a_record():
    assert decode(b'inputs\n""\n\n" "\nb', "text/csv", Settings()) == {"inputs": ["", " ", "b"]}


def test_batch_transform_gets_one_line_for_each_record():
    backend = HuggingFaceBackend(ModelSetup(Path(), Settings(batch_transform=True)), print)
    record = request(b'{"inputs": "a"}', accept="application/jsonlines")
    backend.decode(record)
    for entities in ([], [{"word": "Anna"}, {"word": "Paris"}]):
        body = backend.encode(record, entities).body
        assert list(map(json.loads, body.splitlines())) == [entities]
    with pytest.raises(BadRequest, match="Send JSON Lines"):
        decode(b"good\nbad\n", "text/plain", Settings(batch_transform=True))


@pytest.mark.parametrize(
    ("source", "loads", "needs"),
    [
        ('"""Uses the default model_fn."""', False, False),
        ("from helpers import load as model_fn", True, False),
        ("from helpers import *", True, False),
        (f"import {HUGGINGFACE}.content_types\nmodel_fn = print", True, True),
        (f"try:\n import {HUGGINGFACE}\nexcept ImportError: pass", False, False),
    ],
)
def test_what_a_script_says_about_its_toolkit(tmp_path, source, loads, needs):
    (file := tmp_path / "inference.py").write_text(source)
    assert (may_load_model(file), needs_huggingface(file)) == (loads, needs)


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
    groups = list(by_length([2 * length for length in lengths], 32, 512))
    assert sorted(index for group in groups for index in group) == list(range(len(lengths)))
    for sizes in ([lengths[index] for index in group] for group in groups if len(group) > 1):
        assert 2 * max(sizes) * len(sizes) <= 512
        assert 2 * (max(sizes) * len(sizes) - sum(sizes)) <= 32 * (len(sizes) - 1)
    cost = sum(32 + 2 * len(group) * max(lengths[index] for index in group) for group in groups)
    assert cost <= sum(32 + 2 * length for length in lengths)
