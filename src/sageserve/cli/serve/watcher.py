"""Tell `serve --reload` when a model's files have changed."""

import asyncio
import contextlib
import math
import re
import time
from collections.abc import Coroutine
from pathlib import Path
from typing import Any

from sageserve.cli import terminal
from sageserve.cli.model_folder import FileStates, file_states
from sageserve.errors import SageserveError
from sageserve.models.files import is_weights

_POLL_SECONDS = 0.25
_MAX_POLLS_PER_WRITE = 40  # A file that never stops changing causes a restart after so many.
_STARTUP_GRACE_SECONDS = 1  # Writes until this long after a start may be the model's own.
_SOURCE_FILE = re.compile(r".*\.(py|ya?ml|mar|tar\.gz|tgz)|requirements.*\.txt")
_IGNORED_ENDINGS = (".log", ".swp", ".swx", "~")  # Logs, and editors' swap and backup files.


class FileWatcher:
    """Notices changes to a model's files, by polling, which works on every kind of mount.

    A model that writes files as it loads must not restart the server for ever, and nothing tells
    who has written a file. So a data file that changes during a start is taken for the model's own
    output if it is new, or if it also changed during the start before. A warning names it.

    With no model, the watcher never reports a change.
    """

    def __init__(self, model: Path | None) -> None:
        self._model = model
        self._start_ended_at = math.inf
        self._changed_in_start: set[Path] = set()  # Data files changed during the last start.

    def on_start_ended(self) -> None:
        """Note that the server's start has ended, whether it succeeded or failed."""
        self._start_ended_at = time.monotonic()

    def next_change(self) -> Coroutine[Any, Any, Path]:
        """Poll the files now, and return a coroutine that gives the first one to change."""
        self._start_ended_at = math.inf
        return self._wait_for_change(self._poll())

    async def _wait_for_change(self, before: FileStates) -> Path:
        """Wait until a file has changed and its writing has stopped."""
        changed_last_start, self._changed_in_start = self._changed_in_start, set()
        outputs: set[Path] = set()
        last, polls = before, 0
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            now = await asyncio.to_thread(self._poll)
            if time.monotonic() < self._start_ended_at + _STARTUP_GRACE_SECONDS:
                data = set(filter(_is_data, _changed(before, now)))
                self._changed_in_start |= data
                found = {path for path in data if path in changed_last_start or path not in before}
                for path in sorted(found - outputs):
                    _warn_of_output(path)
                outputs |= found
                before = {path: state for path, state in before.items() if path not in outputs}
                before |= {path: now[path] for path in outputs & now.keys()}
            changed = _changed(before, now)
            polls = polls + 1 if changed else 0
            is_settled = changed.isdisjoint(_changed(last, now))
            if changed and (is_settled or polls > _MAX_POLLS_PER_WRITE):
                return min(changed)
            last = now

    def _poll(self) -> FileStates:
        files: FileStates = {}
        with contextlib.suppress(SageserveError):  # A folder may vanish as it is read.
            files = file_states(self._model) if self._model else {}
        return {path: files[path] for path in files if not path.name.endswith(_IGNORED_ENDINGS)}


def _changed(before: FileStates, after: FileStates) -> set[Path]:
    return {path for path, _ in before.items() ^ after.items()}


def _is_data(path: Path) -> bool:
    return not (is_weights(path) or _SOURCE_FILE.fullmatch(path.name))


def _warn_of_output(path: Path) -> None:
    terminal.show_warning(
        f"{terminal.printable(str(path))} was written as the server started, so it is taken for "
        "the model's own output and causes no restart. If you have written it, save it again."
    )
