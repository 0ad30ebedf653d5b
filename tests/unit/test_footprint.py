"""Counting the pages that real processes share."""

import functools
import subprocess
import sys

import pytest
from support.models import write_files

from sageserve.config.settings import MIB
from sageserve.server.endpoints.memory import Memory
from sageserve.system import machine
from sageserve.system.mapped_files import on_disk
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


def test_mapped_weights_come_off_a_cgroups_headroom_before_they_are_read(tmp_path):
    files = {
        "proc/meminfo": "MemTotal: 9000000 kB\nMemAvailable: 9000000 kB",
        "proc/self/cgroup": "0::/",
        "sys/fs/cgroup/memory.max": str(3000 * MIB),
        "sys/fs/cgroup/memory.current": str(1000 * MIB),
    }
    limits = functools.partial(machine.memory_limits, write_files(tmp_path, files))
    memory = Memory(None, limits, Footprint())
    with (tmp_path / "weights").open("wb") as file:
        file.truncate(500 * MIB)
    code = f"""
import mmap
with open({str(tmp_path / "weights")!r}) as file:
    weights = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
print(flush=True)
sys.stdin.read()
"""
    with start(code) as worker:
        worker.stdout.readline()
        weights = memory.find_weights([worker.pid], has_code=True)
        assert [file.size for file in weights] == [500 * MIB]
        if not on_disk(weights):
            pytest.skip("The temp folder is a tmpfs, whose files the kernel counts itself.")
        with memory.footprint.counting_weights("model", weights):
            libraries = memory.footprint.of_libraries()
            assert memory.headroom() + libraries == pytest.approx(1500 * MIB, abs=10 * MIB)
        assert memory.headroom() == 2000 * MIB
