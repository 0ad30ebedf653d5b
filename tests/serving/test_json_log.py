"""SAGESERVE_LOG_FORMAT=json, and output that several workers share."""

import json
import os
import re
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from functools import partial

import pytest
from support.models import PUPPET, base_with
from support.server import SERVE, Server, answer, together, until

VARIABLES = {
    "SAGESERVE_LOG_FORMAT": "json",
    "SAGESERVE_ACCESS_LOG": "true",
    "TS_MAX_REQUEST_SIZE": 2000,
}
LOGGING = f"{PUPPET}\nimport logging, warnings\n"
TRACED = {"X-Amzn-SageMaker-Inference-Id": "order-7"}


def parse(text):
    """Fails unless each whole line is a record, or a print that says `printed`."""
    lines = text.split("\n")[:-1]
    found = [json.loads(line) for line in lines if "printed" not in line]
    assert all(list(each)[:4] == ["time", "level", "logger", "message"] for each in found)
    return found


def records(server, words, **fields):
    """Those with these words and fields, once there is one."""

    def find():
        found = [each for each in parse(server.log) if words in each["message"]]
        return [each for each in found if fields.items() <= each.items()]

    return until(find, 20, f"a record with {words!r} and {fields}")


def test_a_scripts_record_names_its_model_worker_and_request(endpoint):
    model = endpoint.script(f"{LOGGING}logging.warning('importing')")
    code = r"logging.getLogger('shop').info('two\nlines %s', '\u00e9\udc80'); reply = os.getpid()"
    reply = model.run(code, headers=TRACED)
    (record,) = records(endpoint.server, "two\nlines")
    when = datetime.strptime(record.pop("time"), "%Y-%m-%dT%H:%M:%S.%f%z")
    assert when.timestamp() == pytest.approx(time.time(), abs=600)
    about = {"model": model.name, "worker": reply.json()}
    assert record == about | {
        "level": "INFO",
        "logger": "shop",
        "message": "two\nlines \u00e9\udc80",
        "request_id": reply.headers["x-request-id"],
        "inference_id": "order-7",
    }
    (early,) = records(endpoint.server, "importing", **about)
    assert "request_id" not in early


def test_a_failure_and_its_access_line_name_the_request(endpoint):
    model = endpoint.script(LOGGING)
    id = model.run("1 / 0", headers=TRACED).json()["requestId"]
    about = {"model": model.name, "request_id": id, "inference_id": "order-7"}
    (failure,) = records(endpoint.server, "failed with 500", level="ERROR", **about)
    assert (
        failure["message"] == f"Request {id} failed with 500: ZeroDivisionError: division by zero"
    )
    assert re.match(r'Traceback .*\n +File ".*/inference.py"', failure["exception"])
    assert failure["worker"] > 0
    assert len(records(endpoint.server, f"POST {model.path} 500", **about)) == 1


def test_a_scripts_exceptions_and_warnings_are_one_line_each(endpoint):
    model = endpoint.script(LOGGING)
    model.run("try: {}['key']\nexcept KeyError: logging.exception('caught')\nwarnings.warn('old')")
    (caught,) = records(endpoint.server, "caught", model=model.name)
    assert caught["exception"].endswith("KeyError: 'key'")
    assert len(records(endpoint.server, "UserWarning: old", logger="py.warnings")) == 1


@pytest.mark.only_on("direct")
@pytest.mark.parametrize(
    "setup",
    [
        "log.addHandler(logging.StreamHandler(sys.stdout))",
        "log.addHandler(logging.StreamHandler()); log.propagate = False",
        "logging.basicConfig(format='plain %(message)s')",
        "logging.basicConfig(force=True)",
        "logging.root.handlers.clear()",
    ],
)
def test_a_scripts_own_handlers_neither_repeat_a_record_nor_make_it_text(endpoint, setup):
    model = endpoint.script(f"{LOGGING}log = logging.getLogger('own')\n{setup}")
    model.run("log.warning('once')")
    assert len(records(endpoint.server, "once", model=model.name)) == 1


def test_a_scripts_log_file_keeps_its_own_format(endpoint, tmp_path):
    handler = f"logging.FileHandler({str(tmp_path / 'own.log')!r})"
    endpoint.script(f"{LOGGING}logging.root.addHandler({handler})").run("logging.info('filed')")
    assert (tmp_path / "own.log").read_text() == "filed\n"
    assert records(endpoint.server, "filed")


def test_prints_pass_untouched(endpoint):
    line = '{"_aws": {"Timestamp": 1, "CloudWatchMetrics": []},  "printed": "\u00e9"}'
    endpoint.script(LOGGING).run(f"print({line!r})")
    assert line in endpoint.server.log.splitlines()


def test_a_batchs_record_names_all_its_requests(endpoint):
    script = """
        import logging
        def batch_predict_fn(inputs, model):
            logging.info("joined")
            return inputs
        def output_fn(prediction, accept):
            logging.info("alone")
            return ""
    """
    model = endpoint.script(script, {"model-config.yaml": "{batchSize: 2, maxBatchDelay: 100000}"})
    ids = {answer(call).headers["x-request-id"] for call in [model.send([1]), model.send([2])]}
    (joined,) = records(endpoint.server, "joined", model=model.name)
    assert set(joined["request_ids"]) == ids
    assert {each["request_id"] for each in records(endpoint.server, "alone")} == ids


@pytest.mark.only_on("direct")
def test_requests_that_overlap_keep_their_own_ids(endpoint):
    script = """
        import asyncio, logging
        arrived = []
        async def transform_fn(model, body, content_type, accept):
            arrived.append(body)
            while len(arrived) < 3:
                await asyncio.sleep(0.01)
            await asyncio.to_thread(logging.info, "overlap %s", body)
            return body
    """
    model = endpoint.script(script, {"model-config.yaml": "workerConcurrency: 3"})
    for reply in together(*(partial(model.invoke, n) for n in range(3))):
        (record,) = records(endpoint.server, f"overlap {reply.json()}")
        assert record["request_id"] == reply.headers["x-request-id"]


def test_a_crash_names_the_request_that_it_has_cost(endpoint):
    model = endpoint.script(LOGGING)
    about = {"model": model.name, "worker": model.run("reply = os.getpid()").json()}
    id = model.run("os._exit(9)", headers=TRACED).json()["requestId"]
    assert records(endpoint.server, "It will be replaced", **about)
    assert records(endpoint.server, "with 500", request_id=id, inference_id="order-7", **about)
    assert records(endpoint.server, "A replacement worker", model=model.name)


def test_a_load_that_fails_has_its_traceback_apart(endpoint):
    message = endpoint.refusal("def model_fn(folder): raise OSError('no weights')").message
    (record,) = records(endpoint.server, "no weights")
    assert (record["message"], f"{record['model']!r}" in message) == (message, True)
    assert "in model_fn" in record["exception"]


def test_a_refusal_names_its_setting(endpoint):
    id = endpoint.script(LOGGING).invoke(bytes(2001), headers=TRACED).json()["requestId"]
    assert records(endpoint.server, "TS_MAX_REQUEST_SIZE", request_id=id, inference_id="order-7")


def test_a_failed_start_is_json_to_its_last_line(engine, tmp_path):
    base = base_with(tmp_path, "def model_fn(folder): raise OSError('no weights')")
    variables = {"SAGEMAKER_TS_MIN_WORKERS": 1, "SAGEMAKER_CONTAINER_LOG_LEVEL": "DEBUG"}
    with Server(base, SAGESERVE_LOG_FORMAT="JSON", **variables) as server:
        assert server.exit_code() == 3
        *earlier, last = parse(server.log)
    assert (last["level"], "no weights" in last["message"]) == ("ERROR", True)
    assert "in model_fn" in last["exception"]
    from_the_jvm = [each for each in earlier if each["message"].startswith("TorchServe: ")]
    assert bool(from_the_jvm) == (engine == "torchserve")


@pytest.mark.only_on("direct")
def test_a_bad_setting_is_json_too(tmp_path):
    with Server(tmp_path, SAGESERVE_LOG_FORMAT="json", SAGESERVE_SLOW_REQUEST_MS="1s") as server:
        assert server.exit_code() == 2
        (record,) = parse(server.log)
    assert "SAGESERVE_SLOW_REQUEST_MS" in record["message"]


FLOOD = """
import threading
Path(order["folder"], str(os.getpid())).touch()
while len(os.listdir(order["folder"])) < 2:
    time.sleep(0.001)
def write(word):
    for _ in range(10):
        logging.info(word * 5000)
        print("printed", word * 5000, word)
        print("printed", word, word, file=sys.stderr)
threads = [threading.Thread(target=write, args=[f"{os.getpid()}.{n};"]) for n in range(3)]
[thread.start() for thread in threads], [thread.join() for thread in threads]
raise ValueError(order["folder"] * 50)
"""


@pytest.mark.only_on("direct")
def test_long_lines_of_several_workers_and_threads_stay_whole_in_a_pipe(tmp_path):
    def read_slowly():
        with open(theirs, "rb", buffering=0) as pipe:
            return b"".join(iter(partial(pipe.read, 1000), b"")).decode()

    theirs, ours = os.pipe()
    (meeting := tmp_path / "meeting").mkdir()
    joined = f"import os; os.dup2(1, 2); os.execv({SERVE!r}, ['serve'])"
    variables = {"SAGEMAKER_TS_MIN_WORKERS": 2, "PYTHONUNBUFFERED": 1, **VARIABLES}
    base, order = base_with(tmp_path, LOGGING), {"run": FLOOD, "folder": str(meeting)}
    with ThreadPoolExecutor() as reader:
        with Server(base, (sys.executable, "-c", joined), ours, **variables) as server:
            os.close(ours)
            output = reader.submit(read_slowly)
            together(*[partial(server.ready().invoke, order)] * 2)
        lines = output.result().splitlines()

    found = parse(output.result())
    logged = [each["message"] for each in found if each["logger"] == "root"]
    printed = [line.removeprefix("printed ") for line in lines if "printed" in line]
    assert (len(logged), len(printed), sum("exception" in each for each in found)) == (60, 120, 2)
    for line in [*logged, *printed]:
        assert len(set(re.split("[; ]+", line.strip(";")))) == 1
