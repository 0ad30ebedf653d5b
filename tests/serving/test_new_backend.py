"""A backend that sageserve does not know gets batches, streams, errors and hooks like any other."""

from pathlib import Path

import pytest
from support.models import write_files
from support.server import answer

VARIABLES = {"SAGESERVE_PRELOAD": "support.toy_backend", "PYTHONPATH": Path(__file__).parents[1]}
GLOSSARY = {"glossary.txt": "cat=chat\ndog=chien"}


@pytest.fixture
def load(endpoint):
    def load(files=()):
        write_files(folder := endpoint.folder(), GLOSSARY | dict(files))
        return endpoint.load(folder)

    return load


def test_it_answers_whole_and_streamed(load):
    model = load()
    assert model.invoke("cat", "text/plain").body == b"chat"
    streamed = model.invoke("dog cat", "text/plain")
    assert (streamed.body, streamed.headers["transfer-encoding"]) == (b"chien;chat;", "chunked")


def test_a_batch_is_one_call_in_which_an_input_fails_alone(load):
    model = load({"model-config.yaml": "batchSize: 3\nmaxBatchDelay: 60000"})
    calls = [model.send(text, "text/plain") for text in ("dog", "cow", "batch?")]
    good, bad, size = map(answer, calls)
    assert (good.body, size.body) == (b"chien", b"3")
    assert (bad.status, bad.message) == (400, "The glossary lacks cow.")


def test_a_scripts_hook_overrides_one_of_its_steps(load):
    script = "def output_fn(prediction, accept):\n    return prediction.upper()"
    assert load({"code/inference.py": script}).invoke("cat", "text/plain").body == b"CHAT"
