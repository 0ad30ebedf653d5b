"""The classifier's own tests. They need no server: run `pytest examples/classifier`."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from sageserve.testing import Endpoint

HERE = Path(__file__).parent
WAVES = json.loads((HERE / "request.json").read_text())


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    model = tmp_path_factory.mktemp("model")
    subprocess.run([sys.executable, HERE / "train.py", model], check=True)
    with Endpoint(model) as endpoint:
        yield endpoint


def test_each_wave_gets_its_name(classifier):
    reply = classifier.invoke(WAVES)
    assert reply.status == 200
    assert [wave["shape"] for wave in reply.json()] == ["sine", "square", "sawtooth"]


def test_a_csv_row_gets_a_csv_row(classifier):
    reply = classifier.invoke(",".join(map(str, WAVES[1])), "text/csv", accept="text/csv")
    assert reply.headers["Content-Type"] == "text/csv"
    assert reply.body.splitlines()[-1].startswith(b"square,")


def test_a_wave_of_another_length_fails(classifier):
    reply = classifier.invoke([0.0, 1.0])
    assert reply.status == 500
    assert "shapes cannot be multiplied" in str(reply.exception)
