"""Default batches through real servers, for a backend that asks for them."""

from pathlib import Path

from support.models import write_files
from support.server import answer, until

VARIABLES = {"SAGESERVE_PRELOAD": "support.search_backend", "PYTHONPATH": Path(__file__).parents[1]}


def load(endpoint, yaml="", **files):
    write_files(folder := endpoint.folder(), {"search.txt": "", "model-config.yaml": yaml} | files)
    return endpoint.load(folder)


def queue_up(model, gate, orders):
    """Have these requests wait, in their order, behind one that runs. Returns their replies."""
    calls = [model.send({"wait": str(gate)})]
    until(Path(f"{gate}.begun").exists)
    for order in orders:
        calls.append(model.send(order))
        until(lambda: model.metric("sageserve_requests_in_flight") == len(calls))
    gate.touch()
    return [answer(call) for call in calls][1:]


def test_a_free_worker_takes_what_waits_up_to_the_budget(endpoint, tmp_path):
    model = load(endpoint, "maxBatchDelay: 600000")
    assert model.invoke({}).json()["batch"] == 1
    replies = queue_up(model, tmp_path / "go", [{}] * 3 + [{"text": "x" * 20_000}] + [{}] * 2)
    assert [reply.json()["batch"] for reply in replies] == [3, 3, 3, 1, 2, 2]
    assert model.metric("sageserve_batch_size_count") == 5
    assert endpoint.server.logged("batches of what is waiting, up to about 1000 tokens")


def test_a_given_size_of_one_turns_that_off(endpoint, tmp_path):
    replies = queue_up(load(endpoint, "batchSize: 1"), tmp_path / "go", [{}] * 3)
    assert [reply.json()["batch"] for reply in replies] == [1, 1, 1]


def test_a_crash_fails_only_its_own_request(endpoint, tmp_path):
    replies = queue_up(load(endpoint), tmp_path / "go", [{}, {}, {"crash": True}])
    assert [reply.status for reply in replies] == [200, 200, 500]


def test_a_warm_up_request_also_runs_in_a_batch(endpoint, tmp_path):
    yaml = "warmupRequests:\n- {file: warm.json, contentType: application/json}"
    load(endpoint, yaml, **{"warm.json": f'{{"log": "{tmp_path}/sizes"}}'})
    assert (tmp_path / "sizes").read_text().split() == ["1"] + ["16"] * 16
