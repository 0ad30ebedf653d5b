"""What the watch on memory does, with sizes that the test dictates."""

import asyncio

import pytest
from support.scripted import Rig

from sageserve.config.settings import MIB
from sageserve.server.endpoints import leaks
from sageserve.server.endpoints.memory import Memory
from sageserve.system.memory import Footprint


def poll(times, budget_mb, headroom_mb, sizes_mb):
    """Returns which of the workers are being replaced after so many polls."""
    rig = Rig(workers=len(sizes_mb))
    memory = Memory(budget_mb, lambda **_: [(4000 * MIB, headroom_mb * MIB)], Footprint())
    memory.footprint.in_use = lambda: (500 + sum(sizes_mb)) * MIB
    memory.footprint.of_workers = lambda pids: sizes_mb[pids[0] - 1] * MIB
    watch = leaks.LeakWatch(memory, {"model": rig})
    for _ in range(times):
        asyncio.run(watch.poll())
        rig.clock.run()
    return [process.is_killed for process in rig.live]


def test_one_worker_is_replaced_at_a_time():
    assert poll(5, 1000, 2000, [300, 700, 400]) == [False, True, False]


def test_no_other_is_replaced_while_the_end_of_the_first_will_be_enough(monkeypatch, caplog):
    monkeypatch.setattr(leaks, "_MIN_PAUSE_SECONDS", -1)
    monkeypatch.setattr(leaks, "_PAUSE_IN_LOADS", 0)
    assert poll(5, 1000, 2000, [50, 800]) == [False, True]
    assert len(caplog.records) == 1
    assert poll(5, 1000, 2000, [50, 800, 600]) == [False, True, True]


@pytest.mark.parametrize(
    ("budget_mb", "headroom_mb", "sizes_mb", "warning"),
    [
        (None, 100, [3000], "Only 100 MiB of memory is left"),
        (5000, 100, [3000], "Only 100 MiB of memory is left"),
        (400, 2000, [10], "No worker has grown"),
    ],
)
def test_where_a_replacement_is_not_wanted_or_cannot_help_it_warns_once(
    caplog, budget_mb, headroom_mb, sizes_mb, warning
):
    assert poll(3, budget_mb, headroom_mb, sizes_mb) == [False]
    (record,) = caplog.records
    assert warning in record.message
