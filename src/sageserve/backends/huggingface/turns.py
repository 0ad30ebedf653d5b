"""Sharing a pipeline between threads."""

import threading


class Turns:
    """A lock for a pipeline, whose tokenizer and model keep a call's settings on themselves."""

    def __init__(self) -> None:
        self._turn = threading.Lock()
        self._next = threading.Lock()  # Or a thread that lets go would at once win the lock again.

    def __enter__(self) -> None:
        with self._next:
            self._turn.acquire()

    def __exit__(self, *_: object) -> None:
        self._turn.release()

    def give_way(self) -> None:
        """Let those who wait go first."""
        self.__exit__()
        self.__enter__()
