"""The profile behind `sageserve check --profile`."""

import cProfile
import os
import pstats
import sys
import threading
from collections.abc import Callable
from typing import Any


class Profiler:
    """Make it before the load, which may start threads. It leaves out the first request."""

    def __init__(self, file: str) -> None:
        self._file = file
        self._profiles: list[cProfile.Profile] = []  # This thread's comes first.
        if sys.version_info < (3, 12):  # From then on, one profile sees every thread.
            threading.setprofile(self._join)

    def around(self, run: Callable[..., None]) -> Callable[..., None]:
        def profiled(*arguments: Any) -> None:
            if self._profiles:
                self._profiles[0].runcall(run, *arguments)
                self._save()
            else:
                run(*arguments)
                self._profiles.append(cProfile.Profile())

        return profiled

    def _join(self, *_: object) -> None:
        if self._profiles:
            self._profiles.append(profile := cProfile.Profile())
            profile.enable()

    def _save(self) -> None:
        """After each request, and in one step, since a worker may be killed at any time."""
        stats = pstats.Stats()
        for profile in filter(cProfile.Profile.getstats, self._profiles):
            stats.add(profile)
        stats.dump_stats(f"{self._file}.new")
        os.replace(f"{self._file}.new", self._file)
