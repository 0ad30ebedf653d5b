"""What needs the direct engine either selects it, or names the variable that does."""

import pytest
from support.models import base_with
from support.server import Server

pytestmark = pytest.mark.only_on("torchserve")

VARIABLES_THAT_SELECT = [
    {"SAGESERVE_WORKER_CONCURRENCY": 2},
    {"SAGEMAKER_ENABLE_STATEFUL_SESSIONS": "true"},
]


@pytest.mark.parametrize("variable", VARIABLES_THAT_SELECT)
def test_a_variable_selects_the_engine_and_the_log_says_why(tmp_path, variable):
    with Server(base_with(tmp_path), SAGESERVE_ENGINE="", **variable) as server:
        assert server.ready().logged(f"the direct engine, which {min(variable)} needs")


@pytest.mark.parametrize("variable", VARIABLES_THAT_SELECT)
def test_it_does_not_overrule_the_users_choice(tmp_path, variable):
    with Server(base_with(tmp_path), **variable) as server:
        assert server.exit_code() == 2
        assert (
            f"{min(variable)} needs the direct engine. Set SAGESERVE_ENGINE=direct." in server.log
        )


@pytest.mark.parametrize(
    "files",
    [
        {"model-config.yaml": "workerConcurrency: 2"},
        {"code/inference.py": "def stream_fn(messages, model): yield from messages"},
    ],
)
def test_a_model_that_needs_it_fails_to_load(tmp_path, files):
    with Server(base_with(tmp_path, files=files), SAGESERVE_ENGINE="") as server:
        assert server.exit_code() == 3
        assert "needs the direct engine. Set SAGESERVE_ENGINE=direct." in server.log
