import os

import pytest
from support.models import write_files

from sageserve.system import machine

MEMINFO = {"proc/meminfo": "MemTotal: 1000 kB\nMemAvailable: 800 kB\n"}
V1 = {"proc/self/cgroup": "3:memory:/docker/a\n2:cpu,cpuacct:/docker/a\n0::/\n"}
V2 = {"proc/self/cgroup": "0::/pod/box\n"}


def under_cgroup(files):
    return {f"sys/fs/cgroup/{name}": text for name, text in files.items()}


@pytest.mark.parametrize(
    ("version", "files", "cores"),
    [
        (V2, {"pod/box/cpu.max": "max 100000"}, 16),
        (V2, {"pod/box/cpu.max": "max 100000", "pod/cpu.max": "250000 100000"}, 3),
        (V2, {"cpu.max": "25000 100000"}, 1),
        (V1, {"cpu/cpu.cfs_quota_us": "400000", "cpu/cpu.cfs_period_us": "100000"}, 4),
        (V1, {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 16),
        ({}, {}, 16),
    ],
)
def test_usable_cores(tmp_path, monkeypatch, version, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(16)))
    assert machine.usable_cores(write_files(tmp_path, version | under_cgroup(files))) == cores


@pytest.mark.parametrize(
    ("version", "files"),
    [
        (V2, {
            "pod/box/memory.max": "max",
            "pod/box/memory.current": "1",
            "pod/memory.max": "500",
            "pod/memory.current": "450",
            "pod/memory.stat": "file 300\nactive_file 100\ninactive_file 150\nfile_mapped 50",
        }),
        (V1, {
            "memory/docker/a/memory.limit_in_bytes": "9223372036854771712",
            "memory/docker/a/memory.usage_in_bytes": "1",
            "memory/memory.limit_in_bytes": "500",
            "memory/memory.usage_in_bytes": "450",
            "memory/memory.stat": "active_file 1\ntotal_active_file 250\ntotal_mapped_file 50",
        }),
    ],
)  # fmt: skip
def test_page_cache_counts_as_headroom(tmp_path, version, files):
    root = write_files(tmp_path, MEMINFO | version | under_cgroup(files))
    assert machine.memory_limits(root) == [(1024_000, 819_200), (500, 250)]
    # What is mapped counts only once, and weights count even where the cache does not hold them.
    assert machine.memory_limits(root, needed_cache=40)[1] == (500, 250)
    assert machine.memory_limits(root, needed_cache=400) == [(1024_000, 818_800), (500, -100)]


@pytest.mark.parametrize(
    ("visible", "cards"),
    [
        (None, ["0", "1"]),
        ("", []),
        ("-1", []),
        ("1,7,0", ["1"]),
        ("MIG-a, GPU-b", ["MIG-a", "GPU-b"]),
    ],
)
def test_visible_gpus(tmp_path, visible, cards):
    tool = "#!/bin/sh\necho 'GPU 0: A (UUID: GPU-a)'; echo '  MIG 1g Device 0:'; echo 'GPU 1: B'"
    (write_files(tmp_path, {"nvidia-smi": tool}) / "nvidia-smi").chmod(0o755)
    environ = {} if visible is None else {"CUDA_VISIBLE_DEVICES": visible}
    assert machine.visible_gpus({"PATH": str(tmp_path), **environ}) == cards
    assert machine.visible_gpus({"PATH": str(tmp_path / "none"), **environ}) == []
