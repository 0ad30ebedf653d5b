import pytest

from sageserve.config.settings import Settings
from sageserve.server.assembly import _workers_environment


@pytest.mark.parametrize(
    ("variables", "policy"),
    [
        ({}, None),
        ({"SAGEMAKER_MULTI_MODEL": "true"}, "PASSIVE"),
        ({"SAGEMAKER_MULTI_MODEL": "true", "OMP_WAIT_POLICY": "ACTIVE"}, "ACTIVE"),
    ],
)
def test_idle_threads_do_not_spin_where_models_share_the_cores(variables, policy, tmp_path):
    environment = _workers_environment(Settings.read(variables), variables, tmp_path)
    assert environment.get("OMP_WAIT_POLICY") == policy
