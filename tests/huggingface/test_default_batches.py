"""An encoder with no script and no batch size, on real servers and in the commands."""

import pytest
from support import cli, tiny_models
from support.mock_hub import mock_hub
from support.pretrained import assert_same
from support.server import Server, answer, until

from sageserve.testing import Endpoint

TEXTS = [" ".join(tiny_models.WORDS[5 + n % 4 : 7 + n % 7 + n % 4]) for n in range(12)]
BATCHES = "batches of what is waiting, up to about"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_models.save(tiny_models.bert(num_labels=1), tmp_path_factory.mktemp("model"))


def assert_each_has_its_own_score(replies):
    model, tokenizer = tiny_models.bert(num_labels=1), tiny_models.tokenizer()
    for text, reply in zip(TEXTS, replies, strict=True):
        score = model(**tokenizer(text, return_tensors="pt")).logits.sigmoid().item()
        assert_same(reply.json(), [{"label": "LABEL_0", "score": score}])


def test_a_model_from_the_hub_batches_what_waits_and_goes_by_its_id(engine, folder, tmp_path):
    variables = {"HF_MODEL_ID": "shop/ranker", "HF_HUB_CACHE": tmp_path / "cache"}
    variables |= {"SAGEMAKER_TS_MAX_BATCH_DELAY": 600_000, "HF_HOME": tmp_path / "home"}
    with (
        mock_hub({"shop/ranker": folder}) as hub,
        Server(tmp_path, HF_ENDPOINT=hub, **variables) as server,
    ):
        (worker,) = server.ready().workers()
        assert "batch size" not in server.log and BATCHES in server.log
        assert server.get("/v1/models/shop/ranker").json()["id"] == "shop/ranker"
        lone = server.invoke({"query": "a", "documents": ["day"]}, path="/v1/rerank")
        assert lone.json()["model"] == "shop/ranker"

        worker.suspend()
        calls = [server.send({"inputs": text}) for text in TEXTS]
        until(lambda: server.metric("sageserve_requests_in_flight") == len(TEXTS))
        worker.resume()
        assert_each_has_its_own_score(map(answer, calls))
        assert server.metric("sageserve_batch_size_sum") == 1 + len(TEXTS)
        assert server.metric("sageserve_batch_size_count") < len(TEXTS) / 2


def test_a_test_can_send_it_a_batch_unless_a_size_of_one_is_given(folder):
    bodies = [{"inputs": text} for text in TEXTS]
    with Endpoint(folder) as endpoint:
        assert_each_has_its_own_score(endpoint.invoke_batch(bodies))
    with (
        Endpoint(folder, {"SAGEMAKER_TS_BATCH_SIZE": 1}) as endpoint,
        pytest.raises(ValueError, match="the batch size is 1"),
    ):
        endpoint.invoke_batch(bodies)


def test_check_reports_the_batches(folder):
    result = cli.run("check", folder, "--engine", "direct", "--workers", 1)
    assert result.code == 0
    assert BATCHES in " ".join(result.out.split())


@pytest.mark.only_on("direct")
def test_a_worker_does_not_grow_with_each_length_of_input(engine, tmp_path):
    sizes = {"hidden_size": 384, "num_hidden_layers": 1}
    tiny_models.save(tiny_models.bert(**sizes), tmp_path / "model")
    with Server(tmp_path, SAGEMAKER_TS_MIN_WORKERS=1, OMP_NUM_THREADS=1) as server:
        (worker,) = server.ready().workers()
        assert server.invoke({"inputs": "a " * 300}).status == 200
        before = worker.memory_info().rss
        for length in range(1, 300):
            assert server.invoke({"inputs": "a " * length}).status == 200
        assert worker.memory_info().rss - before < 150 * 2**20  # Unbounded caches take 250.
