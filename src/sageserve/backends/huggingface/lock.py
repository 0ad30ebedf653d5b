"""Lets one request at a time use a pipeline, and stops the work of callers who have gone.

A pipeline needs a lock, because its tokenizer and its model store each call's settings. A hook on
the model makes each of its calls a checkpoint, at which work can end or give way to other requests.
"""

import contextlib
import functools
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import torch

from sageserve.backends.request import Request
from sageserve.errors import CallerGone

_SLICE_SECONDS = 0.005  # Work that has had the model for this long lets waiting requests have it.

_current: ContextVar["Turn | None"] = ContextVar("turn", default=None)


class FairLock:
    """A lock that a thread cannot take again while another one waits for it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._next_in_line = threading.Lock()

    def acquire(self, requests: Sequence[Request]) -> None:
        """Wait for the lock. That time does not count towards these requests' timeouts."""
        for request in requests:
            request.mark_blocked(True)
        with self._next_in_line:
            self._lock.acquire()
        for request in requests:
            request.mark_blocked(False)

    def release(self) -> None:
        self._lock.release()


class Turn:
    """One hold of a pipeline's lock, on behalf of the requests that share the work."""

    def __init__(self, lock: FairLock, requests: Sequence[Request], can_pause: bool) -> None:
        self._lock = lock
        self._requests = requests
        self._can_pause = can_pause
        self._since = time.monotonic()
        self._check_length: Callable[[int], None] | None = None
        self.has_called_model = False

    def begin_run(self, check_length: Callable[[int], None]) -> None:
        """Begin a call of the pipeline. The callback may refuse the first tokens that it reads."""
        self._check_length, self.has_called_model = check_length, False

    def stop_if_abandoned(self) -> None:
        """Raise if no caller waits for the work any longer."""
        if self._requests and all(request.is_abandoned for request in self._requests):
            raise self._requests[0].cancellation or CallerGone("The caller has hung up.")

    def yield_lock(self) -> None:
        """Let waiting requests use the pipeline, which must be between two of its calls."""
        self.stop_if_abandoned()
        if time.monotonic() - self._since > _SLICE_SECONDS:
            self._lock.release()
            self._lock.acquire(self._requests)
            self._since = time.monotonic()
            self.stop_if_abandoned()

    def checkpoint(self) -> None:
        """Give way in the middle of a pipeline's call if that is safe, or else only stop."""
        if self._can_pause:
            self.yield_lock()
        self.stop_if_abandoned()

    def on_model_call(self, input_ids: Any, is_outermost: bool) -> None:
        """Check a call's tokens, and stop or give way. Within the model it is safe only to stop."""
        if self._check_length and torch.is_tensor(input_ids):
            check, self._check_length = self._check_length, None
            check(input_ids.shape[-1])
        self.has_called_model = True
        if is_outermost:
            self.checkpoint()
        else:
            self.stop_if_abandoned()


class PipelineLock:
    """Hands out the turns on one pipeline."""

    def __init__(self, model: Any, can_pause: bool) -> None:
        self._can_pause = can_pause
        self._lock = FairLock()
        self._long_work = FairLock()
        modules = _hooked_modules(model) if isinstance(model, torch.nn.Module) else {}
        self.sees_model_calls = bool(modules)
        for module, is_outermost in modules.items():
            hook = functools.partial(_before_forward, is_outermost)
            module.register_forward_pre_hook(hook, prepend=True, with_kwargs=True)

    @contextlib.contextmanager
    def take(self, requests: Sequence[Request], is_long: bool) -> Iterator[Turn]:
        """Wait for a turn.

        Long pieces of work run one after the other, so that each ends as early as it would with no
        concurrency, and only one holds memory. Short ones and streams run in between their steps.
        """
        with contextlib.ExitStack() as stack:
            for lock in (self._long_work, self._lock) if is_long else (self._lock,):
                lock.acquire(requests)
                stack.callback(lock.release)
            turn = Turn(self._lock, requests, self._can_pause)
            stack.callback(_current.reset, _current.set(turn))
            turn.stop_if_abandoned()
            yield turn


def checkpoint() -> None:
    """Let the present turn end or give way. Outside of a turn, do nothing."""
    if turn := _current.get():
        turn.checkpoint()


def _before_forward(is_outermost: bool, module: Any, args: Any, keywords: dict[str, Any]) -> None:
    if not _is_compiling() and (turn := _current.get()):
        turn.on_model_call(keywords.get("input_ids"), is_outermost)


def _is_compiling() -> bool:
    """Whether torch.compile is tracing the model. torch 2.0 cannot tell."""
    compiler = getattr(torch, "compiler", None)
    return hasattr(compiler, "is_compiling") and torch.compiler.is_compiling()


def _hooked_modules(model: Any) -> dict[torch.nn.Module, bool]:
    """Map the modules that get a hook to whether each is the model. TorchScript takes no hook."""
    base = model.get_base_model() if hasattr(model, "get_base_model") else model  # peft wraps it.
    # BLIP's `generate` calls only the model's children. With the layers, a slow call can stop too.
    parts = [*base.children(), *_layers(base)]
    if getattr(getattr(base, "config", None), "is_encoder_decoder", False):
        with contextlib.suppress(AttributeError):
            parts.append(base.get_encoder())
    hooked = dict.fromkeys([base, *parts], False) | {model: True}
    return {each: hooked[each] for each in hooked if not isinstance(each, torch.jit.ScriptModule)}


def _layers(module: torch.nn.Module) -> Iterator[torch.nn.Module]:
    for child in module.children():
        yield from child.children() if isinstance(child, torch.nn.ModuleList) else _layers(child)
