"""Hiding the warnings of a parser, since callers must not be able to write to the log."""

import contextlib
import threading
import warnings


class _NoWarnings:
    """The filters belong to the process, so threads that each restored them would leave ours on."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0
        self._saved = contextlib.ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            self._users += 1
            if self._users == 1:
                self._saved.enter_context(warnings.catch_warnings())
                warnings.simplefilter("ignore")

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._saved.close()


no_warnings = _NoWarnings()
