"""Workers that hold many requests. Tests make requests meet, and time nothing."""

import http.client
import io
import json
import textwrap

import numpy as np
import pytest
from PIL import Image
from support.models import PUPPET, assert_predicts, base_with, write_files
from support.server import Server, answer, together, until

pytestmark = pytest.mark.only_on("direct")


def concurrent(places, **keys):
    keys = {"workerConcurrency": places, **keys}
    return {"model-config.yaml": "\n".join(f"{key}: {value}" for key, value in keys.items())}


def all_at_once(model, bodies, **more):
    return [answer(call) for call in [model.send(body, **more) for body in bodies]]


@pytest.fixture(scope="module")
def puppet(endpoint):
    return endpoint.script(PUPPET, concurrent(4, responseTimeout=3))


def pid_of(puppet):
    return puppet.run("reply = os.getpid()").json()


def begin(puppet, folder, name, then="reply = os.getpid()"):
    """A request that has begun, and goes on when the file `go` is there."""
    call = puppet.send({"run": f"Path('{folder}/{name}').touch(); wait_for('{folder}/go'); {then}"})
    until((folder / name).exists)
    return call


def test_requests_run_at_once_and_each_sees_its_own_through_a_kept_context(endpoint):
    script = """
        import threading
        def model_fn(model_dir, context):
            context.barrier, context.seen = threading.Barrier(8), []
            return context
        def predict_fn(data, context):
            context.seen.append(data)
            context.barrier.wait(30)
            context.set_response_header(0, "Echo", context.get_request_header(0, "Mark"))
            context.metrics.add_counter("Met", 1)
            context.barrier.wait(30)
            return [context.get_request_id(), len(context.seen), int(data)]
    """
    model = endpoint.script(script, concurrent(8))
    calls = [model.send([n], headers={"Mark": f"m{n}"}) for n in range(8)]
    for n, reply in enumerate(map(answer, calls)):
        assert reply.json() == [reply.headers["X-Request-Id"], 8, n]
        assert reply.headers["Echo"] == f"m{n}"
    assert model.metric("sageserve_workers") == 1


def test_async_hooks_and_their_tasks_see_their_own_request(endpoint):
    script = """
        import asyncio
        def model_fn(model_dir, context):
            context.arrived = []
            return context
        async def predict_fn(data, context):
            context.arrived.append(data)
            while len(context.arrived) < 8: await asyncio.sleep(0.01)
            async def in_a_task(): return context.get_request_id()
            return await asyncio.gather(in_a_task(), asyncio.to_thread(context.get_request_id))
    """
    for reply in all_at_once(endpoint.script(script, concurrent(8)), [[1]] * 8):
        assert reply.json() == [reply.headers["X-Request-Id"]] * 2


def test_a_thread_of_the_scripts_own_is_told_that_it_has_no_request(puppet):
    code = "from concurrent.futures import *; ThreadPoolExecutor().submit(context.get_request_id)"
    assert "copy_context" in puppet.run(f"{code}.result()").message


def test_no_more_run_than_there_are_places(puppet, tmp_path):
    running = [begin(puppet, tmp_path, f"r{n}") for n in range(4)]
    fifth = puppet.send({"run": f"reply = os.path.exists('{tmp_path}/go')"})
    until(lambda: puppet.metric("sageserve_queue_depth") == 1)
    (tmp_path / "go").touch()
    assert answer(fifth).json() is True
    assert {answer(call).status for call in running} == {200}


def test_the_gradient_mode_of_the_load_holds_on_every_thread(endpoint):
    script = """
        import torch
        torch.set_grad_enabled(False)
        def predict_fn(data, model): return model(data).numpy()
    """
    rows = [[1.0, 2, 3, 4]]
    for reply in all_at_once(endpoint.script(script, concurrent(4)), [rows] * 8):
        assert_predicts(reply.json(), rows)


MODES = """
    import asyncio, torch
    def look(model):
        result = model(torch.ones(1, 4))
        return [str(result.dtype), result.requires_grad, result.is_inference()]
"""
USUAL = ["torch.float32", True, False]


@pytest.mark.parametrize(
    ("mode", "seen"),
    [
        ("no_grad()", ["torch.float32", False, False]),
        ("inference_mode()", ["torch.float32", False, True]),
        ("autocast('cpu', torch.float16)", ["torch.float16", True, False]),
    ],
)
def test_a_mode_of_torch_stays_with_the_task_that_waits_in_it(endpoint, mode, seen):
    script = f"""{MODES}
    gates = [asyncio.Event() for _ in range(3)]
    def model_fn(model_dir): return torch.nn.Linear(4, 4)
    async def in_a_task(model): return look(model)
    async def predict_fn(data, model):
        if (number := int(data)) == 2:  # It looks while the other two wait in the mode.
            await gates[1].wait()
            gates[2].set()
            return look(model)
        await gates[0].wait() if number else None
        with torch.{mode}:
            gates[number].set()
            await gates[2].wait()
            await asyncio.sleep(number / 20)  # The first to enter is the first to leave.
            return [look(model), await asyncio.create_task(in_a_task(model))]
    """
    model = endpoint.script(script, concurrent(3))
    replies = [reply.json() for reply in all_at_once(model, [[0], [1], [2]])]
    assert replies == [[seen, seen], [seen, seen], USUAL]
    assert model.invoke([2]).json() == USUAL


def test_the_other_modes_of_the_load_hold_on_every_thread_too(endpoint):
    script = f"""{MODES}
    modes = torch.autocast("cpu"), torch.inference_mode()
    def model_fn(model_dir):
        for mode in modes: mode.__enter__()
        return torch.nn.Linear(4, 4)
    async def predict_fn(data, model):
        return model, [look(model), await asyncio.to_thread(look, model)]
    def output_fn(prediction, accept): return [*prediction[1], look(prediction[0])]
    """
    seen = endpoint.script(script, concurrent(2)).invoke([0]).json()
    assert seen == [["torch.bfloat16", False, True]] * 3


def test_a_body_is_let_go_once_it_is_decoded_or_refused(endpoint):
    script = """
        import gc, threading
        barrier = threading.Barrier(4)
        def largest_body():
            calls = [each for each in gc.get_objects() if type(each).__name__ == "Invocation"]
            return max(len(call.body) for call in calls)
        def input_fn(body, content_type):
            if len(body) > 1:
                barrier.wait(30)
                raise ValueError("too long")
            return largest_body()
        def predict_fn(while_decoding, model): return [while_decoding, largest_body()]
    """
    model = endpoint.script(script, concurrent(4))
    for reply in all_at_once(model, [bytes(10**6)] * 4):
        assert "ValueError" in reply.message
    assert model.invoke("1").json() == [1, 0]


def test_the_default_predict_keeps_gradients_off_for_itself_alone(endpoint):
    script = """
        import threading, torch
        barrier = threading.Barrier(4)
        def model_fn(model_dir):
            return lambda x: (barrier.wait(30), torch.is_grad_enabled(), barrier.wait(30))[1]
        def output_fn(prediction, accept): return [prediction, torch.is_grad_enabled()]
    """
    for reply in all_at_once(endpoint.script(script, concurrent(4)), [[1.0]] * 8):
        assert reply.json() == [False, True]


def test_the_default_decoders_leave_the_filters_of_warnings_as_they_were(endpoint):
    script = """
        import warnings
        def predict_fn(data, model): return len(warnings.filters)
    """
    model, image = endpoint.script(script, concurrent(8)), io.BytesIO()
    Image.fromarray(np.zeros((600, 600, 3), np.uint8)).save(image, "PNG")
    before = model.invoke([1]).body
    all_at_once(model, [image.getvalue()] * 64, content_type="image/png")
    assert model.invoke([1]).body == before


@pytest.mark.parametrize("mode", ["concat", "loop"])
def test_the_defaults_give_each_caller_its_own_answer(endpoint, mode):
    model = endpoint.script(None, concurrent(16, batchSize=8, batchMode=mode))
    inputs = [[[n, 1.5, 0, -n]] * (1 + n % 3) for n in range(64)]
    for rows, reply in zip(inputs, all_at_once(model, inputs), strict=True):
        assert_predicts(reply.json(), rows)


def test_decoding_and_encoding_overlap_with_the_one_model_call(endpoint):
    script = """
        import threading
        decoded, encoded = (threading.Semaphore(0) for _ in range(2))
        one_call, calls = threading.Lock(), []
        def input_fn(body, content_type):
            decoded.release()
            return body
        def batch_predict_fn(inputs, model):
            assert one_call.acquire(blocking=False), "Two calls ran at once."
            calls.append(len(inputs))
            # The first call needs the second batch decoded, and the second needs the first encoded.
            wanted, count = (decoded, 4) if len(calls) == 1 else (encoded, 2)
            assert all(wanted.acquire(timeout=30) for _ in range(count))
            one_call.release()
            return inputs
        def output_fn(prediction, accept):
            encoded.release()
            return prediction
    """
    model = endpoint.script(script, concurrent(4, batchSize=2, maxBatchDelay=30_000))
    assert [reply.json() for reply in all_at_once(model, range(4))] == [0, 1, 2, 3]
    assert model.metric("sageserve_batch_size_count") == 2
    assert model.metric("sageserve_batch_size_sum") == 4


REUSES = """
    import time, torch
    buffer = torch.zeros(8, 1)
    class Result: pass
    result = Result()
    def model_fn(model_dir): return lambda data: buffer[: len(data)].copy_(data * 2)
    def read(prediction): return prediction.tolist()
    def output_fn(prediction, accept):
        time.sleep(0.005)  # The next call runs meanwhile, if it may.
        return read(prediction)
"""
REUSING_HOOKS = {
    "loop": ("loop", ""),
    "concat": ("concat", ""),
    "nested arrays": ("concat", """
        def predict_fn(data, model): return {"y": [model(data).numpy()]}
        def read(prediction): return prediction["y"][0].tolist()
    """),
    "list": ("loop", """
        def batch_predict_fn(inputs, model): return list(model(torch.cat(inputs)).numpy()[:, None])
    """),
    "retries": ("loop", """
        def batch_predict_fn(inputs, model):
            (data,) = inputs
            return [model(data).numpy()]
    """),
    "unknown object": ("loop", """
        def predict_fn(data, model):
            result.value = model(data).item()
            return result
        def read(prediction): return [[prediction.value]]
    """),
    "stream": ("loop", """
        def read(prediction):
            yield "[["
            time.sleep(0.005)
            yield f"{prediction.item()}]]"
    """),
}  # fmt: skip


@pytest.mark.parametrize("case", REUSING_HOOKS)
def test_a_model_may_reuse_its_output_buffer(endpoint, case):
    mode, hooks = REUSING_HOOKS[case]
    script = textwrap.dedent(REUSES) + textwrap.dedent(hooks)
    model = endpoint.script(script, concurrent(16, batchSize=4, batchMode=mode))
    replies = all_at_once(model, [[[n]] for n in range(64)])
    assert [reply.json() for reply in replies] == [[[2 * n]] for n in range(64)]


def test_output_fn_may_write_to_state_that_the_prediction_hands_it(endpoint):
    script = """
        def model_fn(model_dir): return {"seen": []}
        def predict_fn(data, model): return int(data), model["seen"]
        def output_fn(prediction, accept):
            number, seen = prediction
            seen.append(number)
            return seen
    """
    model = endpoint.script(script, concurrent(8, batchSize=4))
    assert [model.invoke([n]).json() for n in range(3)] == [[0], [0, 1], [0, 1, 2]]


def test_a_handler_written_for_torchserve_may_reuse_its_replies_buffers(endpoint):
    handler = """
        buffers = [bytearray(), bytearray()]
        def handle(data, context):
            for buffer, row in zip(buffers, data or ()):
                buffer[:] = str(row["body"]).encode()
            return data and buffers[: len(data)]
    """
    manifest = {"model": {"modelName": "m", "handler": "h.py", "configFile": "model-config.yaml"}}
    files = {"h.py": handler, "MAR-INF/MANIFEST.json": json.dumps(manifest)}
    model = endpoint.load(write_files(endpoint.folder(), files | concurrent(32, batchSize=2)))
    replies = all_at_once(model, [[n] for n in range(128)])
    assert [reply.json() for reply in replies] == [[n] for n in range(128)]


def test_a_request_that_fails_its_batch_fails_alone(endpoint):
    script = "def batch_predict_fn(inputs, model): return [1 / int(x) for x in inputs]"
    model = endpoint.script(script, concurrent(8, batchSize=4, maxBatchDelay=30_000))
    replies = all_at_once(model, [[1], [0], [2], [4]])
    assert [reply.status for reply in replies] == [200, 500, 200, 200]
    assert [replies[n].json() for n in (0, 2, 3)] == [1, 0.5, 0.25]


def test_a_stuck_model_call_costs_its_worker(endpoint):
    script = """
        import os, time
        def batch_predict_fn(inputs, model):
            time.sleep(max(map(int, inputs)))
            return [os.getpid()] * len(inputs)
    """
    model = endpoint.script(script, concurrent(4, batchSize=2, responseTimeout=1))
    pid = model.invoke([0]).json()
    assert [reply.status for reply in all_at_once(model, [[600]] * 2)] == [504, 504]
    assert until(lambda: (reply := model.invoke([0])).status == 200 and reply.json()) != pid


def test_a_wait_for_the_model_does_not_count_towards_the_timeout(endpoint):
    script = """
        import time
        def batch_predict_fn(inputs, model): return time.sleep(0.8) or inputs
    """
    model = endpoint.script(script, concurrent(8, batchSize=2, responseTimeout=2))
    assert [reply.json() for reply in all_at_once(model, range(8))] == list(range(8))


SENDS = """
    import asyncio, os, time
    from ts.handler_utils.utils import send_intermediate_predict_response
    def send(pieces, context):
        send_intermediate_predict_response(pieces, context.request_ids, "", 200, context)
    def input_fn(body, content_type): return body
    def output_fn(prediction, accept): return prediction
"""


def test_a_hangup_leaves_the_other_streams_of_its_batch_whole(endpoint, tmp_path):
    script = f"""{SENDS}
    def batch_predict_fn(inputs, model, context):
        while not os.path.exists("{tmp_path}/go"):
            send(["."] * len(inputs), context)
            time.sleep(0.02)
        send(inputs, context)
        return ["!"] * len(inputs)
    """
    model = endpoint.script(script, concurrent(4, batchSize=2, maxBatchDelay=30_000))
    gone, staying = model.send("a"), model.send("b")
    gone.getresponse().close()
    gone.close()
    model.server.logged("The caller has hung up")
    (tmp_path / "go").touch()
    assert answer(staying).body.lstrip(b".") == b"b!"


@pytest.mark.parametrize(("kind", "batch_size"), [("async def", 1), ("def", 2)])
def test_a_slow_reader_is_dropped_where_a_wait_would_hold_up_all(endpoint, kind, batch_size):
    script = f"""{SENDS}
    {kind} predict_fn(data, model, context):
        for _ in range(int(data)):
            send([bytes(2**20)], context)
            time.sleep(0.005)
        return "whole"
    """
    model = endpoint.script(script, concurrent(4, batchSize=batch_size))
    slow = model.send(200).getresponse()
    assert model.invoke(0).body == b"whole"
    assert model.server.logged("bytes unread")
    with pytest.raises(http.client.IncompleteRead):
        slow.read()


def stream(body):
    code = textwrap.indent(textwrap.dedent(body), "    ")
    return {"run": f"def pieces():\n{code}\nreply = pieces(), 'text/plain'"}


def test_streams_interleave(puppet, tmp_path):
    before = puppet.metric("sageserve_first_chunk_seconds_count")
    bodies = [stream(f"yield '{n}'; wait_for('{tmp_path}/go'); yield '{n}!'") for n in range(4)]
    responses = [puppet.send(body).getresponse() for body in bodies]
    assert [response.read1() for response in responses] == [b"0", b"1", b"2", b"3"]
    (tmp_path / "go").touch()
    assert [response.read() for response in responses] == [b"0!", b"1!", b"2!", b"3!"]
    assert puppet.metric("sageserve_first_chunk_seconds_count") == before + 4


def test_a_slow_reader_holds_up_only_its_own_stream(puppet, tmp_path):
    made = tmp_path / "made"
    code = f"for n in range(200): Path('{made}').write_text(str(n)); yield bytes([n]) * 2**20"
    slow = puppet.send(stream(code)).getresponse()
    for _ in range(20):
        assert puppet.invoke(stream("yield from 'abc'")).body == b"abc"
    assert int(until(made.read_text)) < 100
    assert all(slow.read(2**20) == bytes([n]) * 2**20 for n in range(200))


def test_a_stuck_thread_times_out_alone_and_its_worker_finishes_the_rest(puppet, tmp_path):
    old = pid_of(puppet)
    code = f"while not os.path.exists('{tmp_path}/go'): yield ''; time.sleep(0.05)\nyield 'whole'"
    other = puppet.send(stream(code))
    assert puppet.run("time.sleep(600)").status == 504
    later = puppet.send({"run": "reply = os.getpid()"})
    until(lambda: puppet.metric("sageserve_requests_in_flight") == 2)
    (tmp_path / "go").touch()
    assert answer(other).body == b"whole"
    assert answer(later).json() != old
    assert "cannot be cancelled" in puppet.server.log


def test_an_async_hook_times_out_alone_and_its_worker_stays(endpoint):
    script = """
        import asyncio, os
        async def predict_fn(data, model):
            await asyncio.sleep(float(data))
            return os.getpid()
    """
    model = endpoint.script(script, concurrent(2, responseTimeout=1))
    pid = model.invoke([0]).json()
    late, in_time = all_at_once(model, [[600], [0.2]])
    assert (late.status, in_time.json()) == (504, pid)
    assert [reply.json() for reply in all_at_once(model, [[0.7]] * 6)] == [pid] * 6


def test_a_stuck_thread_of_an_async_hook_costs_its_worker_too(endpoint):
    script = """
        import asyncio, os, time
        async def predict_fn(data, model):
            await asyncio.to_thread(time.sleep, float(data))
            return os.getpid()
    """
    model = endpoint.script(script, concurrent(2, responseTimeout=1))
    pid = model.invoke([0]).json()
    assert model.invoke([600]).status == 504
    assert model.invoke([0]).json() != pid


@pytest.mark.parametrize(
    "crash", ["os.abort()", "sys.exit()", "raise RuntimeError('CUDA error: device-side assert')"]
)
def test_a_crash_fails_all_that_the_worker_held(puppet, tmp_path, crash):
    old = pid_of(puppet)
    others = [begin(puppet, tmp_path, f"r{n}") for n in range(2)]
    assert puppet.run(crash).status == 500
    assert [answer(call).status for call in others] == [500, 500]
    assert pid_of(puppet) != old


def test_a_handler_written_for_torchserve_runs_at_once_too(tmp_path):
    handler = """
        import threading
        barrier = threading.Barrier(3)
        def handle(data, context):
            if data is not None:
                barrier.wait(30)
                return [context.get_request_id()]
    """
    base = base_with(tmp_path, files={"code/service.py": handler})
    variables = {"SAGEMAKER_HANDLER": "service", "SAGEMAKER_TS_MIN_WORKERS": 1}
    with Server(base, SAGESERVE_WORKER_CONCURRENCY=3, **variables) as server:
        server.ready()
        for reply in together(*[lambda: server.invoke([1])] * 3):
            assert reply.body.decode() == reply.headers["X-Request-Id"]


def test_without_it_hooks_run_on_the_only_thread(endpoint):
    code = "import threading as t; reply = [each.name for each in t.enumerate()]"
    assert endpoint.script(PUPPET).run(code).json() == ["MainThread"]
