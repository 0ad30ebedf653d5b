"""Hooks that are `async def`, with no concurrency set."""

import http.client

import pytest
from support.models import assert_predicts
from support.server import answer, together, until

ROWS = [[1.0, 2, 3, 4]]
STEERED = """
    import asyncio, json, os, time
    from pathlib import Path

    async def transform_fn(model, body, content_type, accept, context):
        scope = {**globals(), "context": context}
        exec("async def run():\\n" + "".join(f" {line}\\n" for line in json.loads(body)), scope)
        result = scope["run"]()
        return result if hasattr(result, "__aiter__") else await result
"""


@pytest.fixture(scope="module")
def steered(endpoint):
    return endpoint.script(STEERED, {"model-config.yaml": "responseTimeout: 2"})


def test_every_hook_may_be_async_and_all_share_one_loop(endpoint):
    model = endpoint.script("""
        import asyncio, json, torch
        loops, ticks = set(), []

        async def note():
            await asyncio.sleep(0)
            loops.add(asyncio.get_running_loop())

        async def tick():
            while True:
                ticks.append(await asyncio.sleep(0.01))

        async def pre_model_fn(model_dir): await note()
        async def model_warmup_fn(model_dir, model): await note()
        async def model_fn(model_dir, context):
            await note()
            context.ticker = asyncio.create_task(tick())
            torch.set_grad_enabled(False)
            return torch.jit.load(f"{model_dir}/model.pt")
        async def input_fn(body, content_type):
            await note()
            return torch.tensor(json.loads(body))
        async def predict_fn(data, model):
            await note()
            return model(data).numpy()
        async def output_fn(prediction, accept):
            await note()
            return {"y": prediction.tolist(), "loops": len(loops), "ticks": len(ticks)}
    """)
    first = model.invoke(ROWS).json()
    assert_predicts(first["y"], ROWS)
    assert first["loops"] == 1
    until(lambda: model.invoke(ROWS).json()["ticks"] > first["ticks"] + 5)


def test_an_async_hook_mixes_with_the_defaults_and_with_batches(endpoint):
    script = "async def batch_predict_fn(inputs, model): return [model(x) for x in inputs]"
    model = endpoint.script(script, {"model-config.yaml": "{batchSize: 3, maxBatchDelay: 500}"})
    inputs = [[[float(n), 0, 0, 1]] for n in range(3)]
    replies = together(*(lambda rows=rows: model.invoke(rows) for rows in inputs))
    for rows, reply in zip(inputs, replies, strict=True):
        assert_predicts(reply.json(), rows)


def test_a_plain_hook_reads_the_async_generator_of_another(endpoint):
    model = endpoint.script("""
        async def predict_fn(data, model):
            for n in range(3): yield n
        def output_fn(pieces, accept): return (f"<{n}>" for n in pieces)
    """)
    assert model.invoke([1]).body == b"<0><1><2>"


def test_an_async_hook_reads_the_async_generator_of_another(endpoint):
    model = endpoint.script("""
        async def predict_fn(data, model):
            for n in range(3): yield n
        async def output_fn(pieces, accept):
            async for n in pieces: yield f"<{n}>"
    """)
    assert model.invoke([1]).body == b"<0><1><2>"


def test_an_async_generator_is_streamed_as_it_is_made(steered, tmp_path):
    gate = tmp_path / "gate"
    lines = [
        "yield 'a'",
        f"while not os.path.exists('{gate}'): await asyncio.sleep(0.01)",
        "yield 1",
    ]
    response = steered.send(lines).getresponse()
    assert response.read1() == b"a"
    gate.touch()
    assert response.read() == b"1"


def test_errors_name_their_cause(steered):
    reply = steered.invoke(["await asyncio.sleep(0)", "raise KeyError('k')"])
    assert (reply.status, steered.server.cause_of(reply)) == (500, "KeyError: 'k'")
    reply = steered.invoke(["raise KeyError('k')", "yield"])
    assert (reply.status, steered.server.cause_of(reply)) == (500, "KeyError: 'k'")
    with pytest.raises(http.client.IncompleteRead):
        steered.invoke(["yield 'a'", "raise KeyError('k')"])
    cancelled = ["task = asyncio.create_task(asyncio.sleep(9))", "task.cancel()", "await task"]
    assert "cancelled" in steered.invoke(cancelled).message


def test_a_timeout_cancels_the_hook_and_keeps_the_worker(steered, tmp_path):
    pid = steered.invoke(["return os.getpid()"]).json()
    late = steered.send(["try: await asyncio.sleep(60)", f"finally: Path('{tmp_path}/f').touch()"])
    assert answer(late).status == 504
    until((tmp_path / "f").exists)
    assert steered.invoke(["return os.getpid()"]).json() == pid


def test_a_hook_that_blocks_the_loop_costs_its_worker(steered):
    pid = steered.invoke(["return os.getpid()"]).json()
    assert steered.invoke(["time.sleep(60)"]).status == 504
    assert steered.invoke(["return os.getpid()"]).json() != pid


def test_a_hangup_cancels_a_generator_that_waits(endpoint, tmp_path):
    model = endpoint.script(STEERED)  # With the default timeout, which cannot be what cancels it.
    waiting, cancelled = tmp_path / "waiting", tmp_path / "cancelled"
    lines = ["yield 'a'", f"Path('{waiting}').touch()", "try: await asyncio.sleep(600)"]
    call = model.send(
        [*lines, f"except asyncio.CancelledError: Path('{cancelled}').touch(); raise"]
    )
    response = call.getresponse()
    until(waiting.exists)  # While still at its `yield`, it would get GeneratorExit.
    response.close()
    call.close()
    until(cancelled.exists, 30)


def test_a_failed_async_load_names_its_cause(endpoint):
    refusal = endpoint.refusal("async def model_fn(model_dir): raise OSError('no weights')")
    assert "OSError: no weights" in refusal.message
