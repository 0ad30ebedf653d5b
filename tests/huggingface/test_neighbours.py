"""One caller's large, long or abandoned request does not fail another's, in a real server.

The models are tiny, and a hook makes each of their calls take a fixed time.
"""

import re
from functools import partial
from pathlib import Path

import pytest
from support import tiny_tasks
from support.models import write_files
from support.server import answer, together, until

VARIABLES = {"SAGESERVE_PRELOAD": "transformers.pipelines", "OMP_NUM_THREADS": 1}
SLOW = """
import time
def model_warmup_fn(model_dir, pipeline):
    def step(*_):
        with open(f"{model_dir}/steps", "a") as file:
            file.write(".")
        time.sleep(0.05)
    pipeline.model.register_forward_pre_hook(step)
"""
ENDLESS = {"inputs": "A", "parameters": {"min_new_tokens": 4000, "max_new_tokens": 4000}}
SHORT = {"inputs": "A", "parameters": {"min_new_tokens": 4, "max_new_tokens": 4}}

direct = pytest.mark.only_on("direct")


@pytest.fixture
def load(endpoint):
    loaded = []

    def load(task, yaml="", script=SLOW, **changes):
        folder = tiny_tasks.save(task, endpoint.folder(), **changes)
        files = {"model-config.yaml": f"hfTask: {task}\n{yaml}", "code/inference.py": script}
        loaded.append(endpoint.load(write_files(folder, files | {"steps": ""})))
        return loaded[-1]

    yield load
    for model in loaded:
        assert model.metric("sageserve_worker_restarts_total") == 0
        model.unload()


def steps(model):
    return (model.folder / "steps").stat().st_size


def test_a_generation_stops_when_its_caller_leaves_or_times_out(load):
    model = load("text-generation", "responseTimeout: 3", n_positions=4096)
    connection = model.send(ENDLESS)
    until(lambda: steps(model) > 2)
    connection.close()
    at_hangup = steps(model)
    assert model.invoke(SHORT).status == 200
    assert steps(model) - at_hangup < 4 + 20  # Until its timeout, it would have made nearly 60.
    assert model.invoke(ENDLESS).status == 504
    assert model.invoke(SHORT).status == 200
    assert model.metric("sageserve_generated_tokens_total") == 8
    assert model.metric("sageserve_input_tokens_total") == 2


@direct
@pytest.mark.parametrize("yaml", ["", "batchSize: 4"])
def test_waiting_for_the_model_is_no_timeout(load, yaml):
    """Each request takes a tenth of the timeout, and all of them together take twice that."""
    model = load("text-generation", f"responseTimeout: 2\nworkerConcurrency: 64\n{yaml}")
    bodies = [SHORT | {"stream": number % 4 == 0} for number in range(20)]
    answers = together(*(partial(model.invoke, body) for body in bodies))
    assert [each.status for each in answers] == [200] * 20
    assert all(b"generated_text" in each.body for each in answers)


@pytest.mark.parametrize("concurrency", [1, pytest.param(16, marks=direct)])
def test_small_requests_never_fail_for_a_large_one(load, concurrency):
    yaml = "responseTimeout: 2\nbatchSize: 8\nmaxBatchDelay: 5000\n"
    model = load("text-classification", f"{yaml}workerConcurrency: {concurrency}")
    large = model.send({"inputs": ["a rather dull film"] * 20_000})
    small = together(*[partial(model.invoke, {"inputs": "good"})] * 7)
    assert [each.status for each in small] == [200] * 7
    assert answer(large).status == 504


@direct
def test_a_small_request_passes_a_large_one_that_is_running(load):
    model = load("text-classification", "workerConcurrency: 4")
    large = model.send({"inputs": ["a rather dull film"] * 20_000})
    until(lambda: steps(model) > 1)
    assert model.invoke({"inputs": "good"}).status == 200
    assert steps(model) < 20_000 / 1024 * 4
    large.close()


@direct
def test_memory_is_in_step_with_what_is_kept(load):
    model = load("text-classification", script="")
    (worker,) = model.server.workers()

    def peak_mb():
        status = Path(f"/proc/{worker.pid}/status").read_text()
        return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) / 1024

    before = peak_mb()
    huge = "A long and dull film. " * 1_100_000
    assert model.invoke({"inputs": huge, "truncation": True}).status == 200
    assert "has over" in model.invoke({"inputs": huge}).message
    assert len(model.invoke({"inputs": ["dull"] * 5000}).json()) == 5000
    assert peak_mb() - before < 300  # Tokenising all of that text takes 1,800.
    assert model.metric("sageserve_cut_inputs_total") == 1
