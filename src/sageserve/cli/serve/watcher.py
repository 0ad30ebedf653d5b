"""Noticing a change to any of a model's files. Looking works on every kind of mount."""

import asyncio
import contextlib
import math
import re
import time
from collections.abc import Coroutine
from pathlib import Path
from typing import Any

from sageserve.cli.source import snapshot
from sageserve.errors import SageserveError
from sageserve.models.files import is_weights

Files = dict[Path, tuple[int, int]]

_LOOK_SECONDS = 0.25
_MAX_LOOKS_AT_A_WRITE = 40
_SOON_SECONDS = 1  # After a start.
_SOURCE = re.compile(r".*\.(py|ya?ml|mar|tar\.gz|tgz)|requirements.*\.txt")


class Watcher:
    def __init__(self, model: Path | None) -> None:
        self._model = model
        self._ready_at = math.inf
        self._changed_by_start: set[Path] = set()

    def on_ready(self) -> None:
        self._ready_at = time.monotonic()

    def next_change(self) -> Coroutine[Any, Any, Path]:
        """A file that differs from now, once the writing has stopped."""
        self._ready_at = math.inf
        return self._wait(self._look())

    async def _wait(self, before: Files) -> Path:
        """A model that writes files as it loads must not restart the server for ever."""
        earlier, self._changed_by_start = self._changed_by_start, set()
        last, looks = before, 0
        while True:
            await asyncio.sleep(_LOOK_SECONDS)
            now = await asyncio.to_thread(self._look)
            changed = {path for path, _ in now.items() ^ before.items()}
            if time.monotonic() < self._ready_at + _SOON_SECONDS:
                data = {p for p in changed if not (is_weights(p) or _SOURCE.fullmatch(p.name))}
                self._changed_by_start |= data
                own = {path for path in data if path in earlier or path not in before}
                earlier, changed = earlier | own, changed - own
                before = {path: state for path, state in before.items() if path not in own}
                before |= {path: now[path] for path in own & now.keys()}
            looks = looks + 1 if changed else 0
            is_settled = all(now.get(path) == last.get(path) for path in changed)
            if changed and (is_settled or looks > _MAX_LOOKS_AT_A_WRITE):
                return min(changed)
            last = now

    def _look(self) -> Files:
        """Without logs, and without what editors keep beside a file."""
        files: Files = {}
        with contextlib.suppress(SageserveError):  # A folder may vanish as it is read.
            files = snapshot(self._model) if self._model else {}
        endings = (".log", ".swp", ".swx", "~")
        return {path: state for path, state in files.items() if not path.name.endswith(endings)}
