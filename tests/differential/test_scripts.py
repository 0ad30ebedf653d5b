"""One script on sagemaker-pytorch-inference and on us. Every difference must be a known one."""

import json
import re
from pathlib import Path

import pytest
from support.models import base_with
from support.server import Server, until

MODULES = ("code/in_code", "in_root", "in_both", "code/in_both", "code/lib/in_lib", "code/fsspec")
# The tests themselves set these.
UNRELATED = re.compile(
    r"variable (\w+_LOCATION|PATH|PYTEST_\w+|\w+_PORT|SAGESERVE_ENGINE|STARTED_BY_TEST|TEMP|TMPDIR"
    r"|TS_\w+_ADDRESS|TS_DISABLE_TOKEN_AUTHORIZATION|TS_ENABLE_METRICS_API)"
)
KNOWN = {
    "arguments": "TorchServe's own would break a script's argparse.",
    "import in_lib": "code/lib/ is on the path.",
    "log line": "It has the time, the level and the request's id.",
    "scheduler": "Workers run under SCHED_BATCH.",
    "status SigBlk": "The JVM leaves SIGQUIT blocked.",
    "status SigIgn": "The JVM leaves a signal of the C library ignored.",
    "variable _SAGESERVE_WORKSPACE": "It tells the worker where the server keeps its temp files.",
    "variable OMP_NUM_THREADS": "The cores are divided among the workers.",
    "variable PYTHONDONTWRITEBYTECODE": "The model's folder is not ours to write to.",
    "variable PYTHONPATH": "It has each of the model's folders once, and none of the toolkit's.",
    "writes bytecode": "See PYTHONDONTWRITEBYTECODE.",
}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    files = {f"{name}.py": "def name(): return __name__" for name in MODULES}
    probe = Path(__file__).with_name("probe.py").read_text()
    return base_with(tmp_path_factory.mktemp("base"), probe, files | {"jinja2.py": ""})


def seen_in(server, base):
    def answer():
        return (reply := server.ready().invoke("")).status == 200 and reply

    # TorchServe shows the model's folder through a link in its temp folder.
    return json.loads(re.sub(rf"{base}(/models/\w{{32}})?", "", until(answer).body.decode()))


@pytest.fixture(scope="module")
def theirs(base, incumbent):
    with incumbent(base) as server:
        return seen_in(server, base)


def test_a_script_sees_the_same(base, theirs, engine):
    with Server(base, SAGEMAKER_MODEL_SERVER_WORKERS=1) as server:
        ours = seen_in(server, base)
    facts = {name for name in ours | theirs if not UNRELATED.fullmatch(name)}
    differences = {n: (theirs.get(n), ours.get(n)) for n in facts if theirs.get(n) != ours.get(n)}
    print(f"{len(facts)} facts. Theirs and ours, where they differ:")
    print(*sorted(differences.items()), sep="\n")
    assert differences.keys() == set(KNOWN)
