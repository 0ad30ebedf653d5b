"""What a worker does with the memory that a request has freed."""

import platform

import pytest
from support.models import PUPPET, base_with
from support.server import Server

pytestmark = [
    pytest.mark.only_on("direct"),
    pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="The settings are glibc's."),
]

# Writes 48 blocks of 1 MiB, frees them, and answers with the MiB that went back to the system.
FREES = """
resident = lambda: int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
blocks = [b"x" * (2**20 + number) for number in range(48)]
before = resident()
del blocks
reply = (before - resident()) / 2**20
"""


def given_back(tmp_path, **variables):
    with Server(base_with(tmp_path, PUPPET), SAGEMAKER_TS_MIN_WORKERS=1, **variables) as server:
        return server.ready().invoke({"run": FREES}).json()


def test_it_is_kept_for_the_next(tmp_path):
    assert given_back(tmp_path) < 4


@pytest.mark.parametrize(
    "variables",
    [{"MALLOC_MMAP_THRESHOLD_": 65536}, {"GLIBC_TUNABLES": "glibc.malloc.mmap_threshold=65536"}],
)
def test_the_users_own_settings_stand(tmp_path, variables):
    assert given_back(tmp_path, **variables) > 40


def test_under_a_memory_budget_it_is_given_back(tmp_path):
    assert given_back(tmp_path, SAGESERVE_MEMORY_LIMIT_MB=4000) > 40


def test_a_multi_model_endpoint_gives_it_back(endpoint):
    assert endpoint.script(PUPPET).invoke({"run": FREES}).json() > 40
