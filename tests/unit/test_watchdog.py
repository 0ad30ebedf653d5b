"""The watchdog's verdicts on real processes, with its limits cut to seconds."""

import asyncio
import subprocess
import sys

import pytest

from sageserve.errors import SageserveError
from sageserve.system import watchdog

SLEEPS, SPINS = "import time; time.sleep(60)", "while True: pass"
STOPS = "import os, signal; os.kill(os.getpid(), signal.SIGSTOP)"


def test_only_a_child_that_does_not_work_counts_as_frozen(monkeypatch):
    for name, seconds in {"_PING_SECONDS": 0, "_FROZEN_SECONDS": 2, "BUSY_SECONDS": 6}.items():
        monkeypatch.setattr(watchdog, name, seconds)

    async def verdict(code, has_started):
        started = asyncio.Event()
        if has_started:
            started.set()
        with subprocess.Popen([sys.executable, "-S", "-c", code]) as child:
            try:
                with pytest.raises(SageserveError) as raised:
                    await watchdog.watch("It", child.pid, started, 7, asyncio.Event().wait)
            finally:
                child.kill()
        return str(raised.value)

    async def verdicts():
        cases = [(SLEEPS, True), (SPINS, True), (SLEEPS, False), (STOPS, False)]
        return await asyncio.gather(*(verdict(*case) for case in cases))

    stuck, busy, importing, stopped = asyncio.run(verdicts())
    assert stuck.endswith("It is stuck.")
    assert "has not answered for 6 s. It is busy" in busy
    assert "has not finished starting after 7 s" in importing
    assert stopped.endswith("It was stopped by a signal or a debugger.")
