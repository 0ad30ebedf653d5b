"""The profile behind `sageserve check --profile`."""

import cProfile
import os
import pstats
import sys
import threading
from collections.abc import Callable
from typing import Any


class Profiler:
    """Profiles every request but the first. Create it before the load, which may start threads."""

    def __init__(self, file: str) -> None:
        self._file = file
        self._profiles: list[cProfile.Profile] = []  # One for each thread, this thread's first.
        if sys.version_info < (3, 12):  # From 3.12 on, one profile sees every thread.
            threading.setprofile(self._profile_thread)

    def around(self, run: Callable[..., None]) -> Callable[..., None]:
        """Wrap the function that runs requests, so that its calls are profiled."""

        def profiled(*arguments: Any) -> None:
            if self._profiles:
                self._profiles[0].runcall(run, *arguments)
                self._save()
            else:
                run(*arguments)
                self._profiles.append(cProfile.Profile())

        return profiled

    def _profile_thread(self, *_: object) -> None:
        if self._profiles:
            self._profiles.append(profile := cProfile.Profile())
            profile.enable()

    def _save(self) -> None:
        """Replace the file atomically after each request, since a worker may be killed any time."""
        stats = pstats.Stats()
        for profile in filter(cProfile.Profile.getstats, self._profiles):
            stats.add(profile)
        stats.dump_stats(f"{self._file}.new")
        os.replace(f"{self._file}.new", self._file)
