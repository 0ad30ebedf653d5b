"""The default log: a script's lines and prints, and requests that a limit turns away."""

import re

import pytest
from support.models import PUPPET
from support.server import answer, until

VARIABLES = {"TS_MAX_REQUEST_SIZE": 2000, "TS_MAX_RESPONSE_SIZE": 2000}
LOGGING = f"{PUPPET}\nimport logging\n"
TIME = r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d,\d{3}"


def output_of(model, code):
    before = len(model.server.log)
    assert model.run(code).status == 200
    return model.server.log[before:]


def test_a_scripts_line_has_the_time_the_level_and_the_request(endpoint):
    reply = endpoint.script(f"{LOGGING}logging.info('importing')").run("logging.error('x%d', 1)")
    id = reply.headers["x-request-id"]
    assert re.search(f"^{TIME} INFO importing$", endpoint.server.log, re.M)
    assert re.search(rf"^{TIME} ERROR \[{id}\] x1$", endpoint.server.log, re.M)


def test_a_script_can_have_bare_lines_back(endpoint):
    model = endpoint.script(f"{LOGGING}logging.basicConfig(format='%(message)s')")
    assert "bare" in output_of(model, "logging.error('bare')").splitlines()


@pytest.mark.only_on("direct")
@pytest.mark.parametrize(
    ("code", "text"),
    [
        ("print('a', end=''); print('b')", "ab\n"),
        ("print('a', end='', flush=True)", "a"),
        ("sys.stdout.buffer.write(b'a'); print('b')", "ab\n"),
        ("print(sys.stdout.name, sys.stderr.mode, sys.stderr.fileno())", "<stdout> w 2\n"),
        ("import click; click.echo('a'); click.echo(b'b', err=True)", "a\nb\n"),
        ("import io; print('a', file=io.TextIOWrapper(sys.stdout.detach()), flush=True)", "a\n"),
        ("sys.stdout.reconfigure(encoding='ascii', errors='replace'); print('\\xe9')", "?\n"),
        (
            "import threading; thread = threading.Thread(target=sys.stdout.write, args='a')\n"
            "thread.start(); thread.join(); print('b')",
            "a\nb\n",
        ),
        (
            "print('a', end='')\nif os.fork() == 0: print('b'); os._exit(0)\nos.wait(); print()",
            "b\na\n",
        ),
    ],
)
def test_what_scripts_do_with_their_output_still_works(endpoint, code, text):
    assert output_of(endpoint.script(PUPPET), code) == text


def test_a_limit_is_named_in_the_log_but_not_for_every_request(endpoint, tmp_path):
    model = endpoint.script(PUPPET, {"model-config.yaml": "jobQueueSize: 1"})
    replies = {
        "TS_MAX_REQUEST_SIZE": [model.invoke(bytes(2001)) for _ in range(3)],
        "TS_MAX_RESPONSE_SIZE": [model.run("reply = bytes(2001)")],
    }
    calls = [model.send({"run": f"wait_for({str(tmp_path / 'go')!r})"}) for _ in range(2)]
    until(lambda: model.metric("sageserve_requests_in_flight") == 2)
    replies["TS_JOB_QUEUE_SIZE"] = [model.run("") for _ in range(3)]
    (tmp_path / "go").touch()
    assert [answer(call).status for call in calls] == [200, 200]

    for setting, (first, *_) in replies.items():
        (line,) = [line for line in endpoint.server.log.splitlines() if setting in line]
        assert f"Request {first.json()['requestId']} " in line
        assert line.endswith(f"with {first.status}: {first.message}")


def test_a_timeout_names_its_request_and_its_setting(endpoint):
    model = endpoint.script(PUPPET, {"model-config.yaml": "responseTimeout: 1"})
    reply = model.run("time.sleep(60)")
    assert "SAGEMAKER_TS_RESPONSE_TIMEOUT" in reply.message
    line = f"Request {reply.json()['requestId']} failed with 504: {reply.message}"
    assert endpoint.server.log.count(line) == 1
