"""Counting the pages that real processes share."""

import contextlib
import functools
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from support.models import write_files

from sageserve.config.settings import MIB
from sageserve.server.endpoints.memory import Memory
from sageserve.server.endpoints.weights import find_weights
from sageserve.system import machine
from sageserve.system.memory import Footprint

# A fork server, which adopts what `orphan` forks.
FORK_SERVER = """
import os, sys, time
from sageserve.system import memory, processes

def orphan():
    if os.fork():
        return False
    parent = os.getpid()
    if os.fork():
        os._exit(0)
    while os.getppid() == parent:
        time.sleep(0.001)
    return True

processes.adopt_orphans()
"""
# A template with 100 MiB, its worker, and that worker's daemon.
FAMILY = """
if not os.fork():
    processes.mark_descendants()
    weights, template = b"x" * 100 * 2**20, os.getpid()
    if orphan():
        processes.mark_descendants()
        worker = os.getpid()
        if orphan():
            print(template, worker, os.getpid(), flush=True)
sys.stdin.read()
"""
# A template with 100 MiB forks two workers and ends. One worker then measures itself.
ENDED_TEMPLATE = """
if os.fork():
    os.wait()
else:
    weights, template = b"x" * 100 * 2**20, os.getpid()
    if not os.fork():
        processes.mark_descendants()
        while os.path.exists(f"/proc/{template}"):
            time.sleep(0.001)
        footprint = memory.Footprint.for_worker(os.getpid(), template)
        print(footprint.of_workers([os.getpid()]), flush=True)
    elif os.fork():
        os._exit(0)
sys.stdin.read()
"""


def start(code):
    command = [sys.executable, "-c", FORK_SERVER + code]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)


def test_a_worker_whose_template_has_ended_counts_only_its_share_of_the_weights():
    with start(ENDED_TEMPLATE) as server:
        assert 45 * MIB < int(server.stdout.readline()) < 70 * MIB


def test_a_templates_pages_count_once_even_before_its_worker_is_reported():
    with start(FAMILY) as server:
        template, worker, daemon = map(int, server.stdout.readline().split())
        templates = {template: template}
        footprint = Footprint(templates)
        assert 95 * MIB < footprint.of_workers([template, worker]) < 130 * MIB
        templates[worker] = template
        assert 95 * MIB < footprint.of_workers([template, worker, daemon]) < 130 * MIB
        assert Footprint().of_workers([template, worker]) > 190 * MIB


@contextlib.contextmanager
def mapping(file, mib, then=""):
    """Yield the pid of a process that has mapped a new file as `mapped`, and then run some code."""
    file.parent.mkdir(parents=True, exist_ok=True)
    with file.open("wb") as opened:
        opened.truncate(mib * MIB)
    code = f"""
import mmap
with open({str(file)!r}) as file:
    mapped = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
{then}
print(flush=True)
sys.stdin.read()
"""
    with start(code) as worker:
        worker.stdout.readline()
        yield worker.pid


def weights_mib(pid, has_gpu=False):
    memory = Memory(None, machine.memory_limits, Footprint())
    weights = find_weights(memory, [pid], has_code=False, has_gpu=has_gpu)
    return [file.size // MIB for file in weights]


@pytest.mark.parametrize(
    ("name", "then", "has_gpu", "counts"),
    [
        ("weights", "os.unlink(file.name)", False, True),
        ("weights", "mapped[::4096]", False, True),
        ("weights", "", True, True),
        ("weights", "mapped[::4096]", True, False),
        ("weights", "as_float32 = mapped[:] * 2", False, False),
        ("env/site-packages/unidic/sys.dic", "", False, False),
        ("lib/libicudata.so.72.1", "", False, False),
    ],
    ids=["deleted", "read", "beside a GPU", "on a GPU", "converted", "installed", "library"],
)
def test_only_weights_count_in_full(tmp_path, name, then, has_gpu, counts):
    with mapping(tmp_path / name, 30, then) as pid:
        assert weights_mib(pid, has_gpu) == ([30] if counts else [])


def test_weights_in_shared_memory_count_once_and_not_as_a_workers_own():
    with (
        tempfile.NamedTemporaryFile(dir="/dev/shm") as file,
        mapping(Path(file.name), 30, "mapped[::4096]") as pid,
    ):
        assert weights_mib(pid) == [30]
        assert Footprint().of_workers([pid]) < 25 * MIB
        assert not Footprint().files_of([pid])[0].is_on_disk()


def test_mapped_weights_come_off_a_cgroups_headroom_before_they_are_read(tmp_path):
    files = {
        "proc/meminfo": "MemTotal: 9000000 kB\nMemAvailable: 9000000 kB",
        "proc/self/cgroup": "0::/",
        "sys/fs/cgroup/memory.max": str(3000 * MIB),
        "sys/fs/cgroup/memory.current": str(1000 * MIB),
    }
    limits = functools.partial(machine.memory_limits, write_files(tmp_path, files))
    memory = Memory(None, limits, Footprint())
    with mapping(tmp_path / "weights", 500) as pid:
        (weights,) = find_weights(memory, [pid], has_code=True, has_gpu=False)
        if not weights.is_on_disk():
            pytest.skip("The temp folder is a tmpfs, whose files the kernel counts itself.")
        memory.footprint.set_weights("model", [weights])
        libraries = memory.footprint.of_libraries()
        assert memory.headroom() + libraries == pytest.approx(1500 * MIB, abs=10 * MIB)
        assert memory.footprint.of_server() - memory.footprint.in_use() == pytest.approx(
            500 * MIB, abs=10 * MIB
        )
        memory.footprint.set_weights("model", [])
        assert memory.headroom() == 2000 * MIB
