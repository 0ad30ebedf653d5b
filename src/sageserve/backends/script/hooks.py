"""Finding and checking the hooks that a script defines."""

import asyncio
import inspect
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from sageserve.backends.context import add_session_names
from sageserve.backends.script.event_loop import EventLoop
from sageserve.backends.script.misspellings import is_misspelling, is_unused, nearest_hook
from sageserve.config.settings import Settings
from sageserve.errors import ModelError, SageserveError
from sageserve.models.source import HOOKS

_EXCLUDED_BY_TRANSFORM = ("input_fn", "predict_fn", "batch_predict_fn", "output_fn")


@dataclass(frozen=True)
class Hook:
    """A function of the script, bound so that it takes just its standard arguments."""

    call: Callable[..., Any]
    takes_context: bool
    is_async: bool  # As far as its definition tells. A plain hook may return a coroutine too.


class UserScript:
    """A model's script, with its checked hooks. For a model without a script, there are none."""

    def __init__(self, module: ModuleType | None, context: Any, settings: Settings) -> None:
        add_session_names(context, module)
        self.module = module
        self.context = context
        self.event_loop = EventLoop(context)
        self.hooks = _find_hooks(module, context, self.event_loop) if module else {}
        self.warnings = list(_warnings_about(module)) if module else []
        if settings.csv_columns and ("input_fn" in self.hooks or "transform_fn" in self.hooks):
            self.warnings.append("csvColumns has no effect, since the script reads bodies itself.")


def _find_hooks(script: ModuleType, context: Any, loop: EventLoop) -> dict[str, Hook]:
    """Bind the script's hooks by their names, or raise if they cannot work as they are."""
    found = {name: getattr(script, name, None) for name in HOOKS}
    if not has_stream_fn(script):
        del found["stream_fn"]
    hooks = {name: _hook(name, fn, context, loop) for name, fn in found.items() if fn is not None}
    clashing = [name for name in _EXCLUDED_BY_TRANSFORM if name in hooks]
    if "transform_fn" in hooks and clashing:
        raise ModelError(
            f"The script defines transform_fn and also {', '.join(clashing)}. transform_fn "
            "replaces the input, predict and output hooks, so remove one or the other."
        )
    _refuse_misspelt_hooks(script, hooks)
    return hooks


def _warnings_about(script: ModuleType) -> Iterator[str]:
    """Warn of a script with no hooks, and of functions named almost like a missing one."""
    if all(getattr(script, name, None) is None for name in HOOKS):
        yield (
            f"The script {getattr(script, '__file__', None) or script.__name__} has no hooks, so "
            "the default ones are used. Define model_fn or another at its top level."
        )
    if fault := _fault_in_stream_fn(script):
        yield f"{fault} As it is, it serves no WebSocket."
    for name, hook in _near_misses(script):
        if inspect.isfunction(getattr(script, name)):
            yield f"The script's {name} is not a hook. Did you mean {hook}?"


def _near_misses(script: ModuleType) -> Iterator[tuple[str, str]]:
    """Yield each public callable that is named almost like a missing hook, and that hook."""
    for name, value in vars(script).items():
        if name in HOOKS or name.startswith("_") or not callable(value):
            continue
        if (hook := nearest_hook(name, HOOKS)) and not hasattr(script, hook):
            yield name, hook


def _refuse_misspelt_hooks(script: ModuleType, defined: Collection[str]) -> None:
    """Fail if a function can only have been meant as a hook, whose default would run instead."""
    mistakes = [
        f"The script's {name} is not a hook, and nothing uses it. Did you mean {hook}?"
        for name, hook in _near_misses(script)
        if is_misspelling(name, hook)
        and not _is_replaced(hook, defined)
        and is_unused(name, script)
    ]
    if mistakes:
        raise ModelError(
            f"{' '.join(mistakes)} Correct the name in {script.__file__}. If the function is not "
            "meant as a hook, remove it or start its name with an underscore."
        )


def _is_replaced(hook: str, defined: Collection[str]) -> bool:
    """Whether other hooks of the script do this one's work."""
    if hook == "transform_fn":
        return any(name in defined for name in _EXCLUDED_BY_TRANSFORM)
    if hook == "predict_fn" and "batch_predict_fn" in defined:
        return True
    return hook in _EXCLUDED_BY_TRANSFORM and "transform_fn" in defined


def has_stream_fn(script: ModuleType) -> bool:
    return getattr(script, "stream_fn", None) is not None and not _fault_in_stream_fn(script)


def _fault_in_stream_fn(script: ModuleType) -> ModelError | None:
    """Say why `stream_fn` cannot be a hook. The load goes on, as it may be a helper's name."""
    try:
        if (function := getattr(script, "stream_fn", None)) is not None:
            _bind("stream_fn", function, None)
    except ModelError as fault:
        return fault
    return None


def _hook(name: str, function: Any, context: Any, loop: EventLoop) -> Hook:
    """Wrap a function so that plain code can call it, even if it is async."""
    call, takes_context = _bind(name, function, context)
    inner = inspect.unwrap(function)
    is_async = inspect.iscoroutinefunction(inner) or inspect.isasyncgenfunction(inner)

    def run(*args: Any) -> Any:
        try:
            return loop.resolve(call(*args))
        except asyncio.CancelledError as error:  # As a BaseException, it would end the worker.
            raise SageserveError(f"{name} awaited a task that was cancelled.") from error

    return Hook(run, takes_context, is_async)


def _bind(name: str, function: Any, context: Any) -> tuple[Callable[..., Any], bool]:
    """Return a function of the standard arguments, and whether it passes on the context."""
    standard = HOOKS[name]
    wanted = f"def {name}({', '.join(standard)}), with an optional context after those"
    if not callable(function):
        raise ModelError(f"{name} must be a function: {wanted}.")
    try:
        signature = inspect.signature(function)
    except ValueError:  # Some built-in functions, such as `model_fn = torch.load`, have none.
        return function, False

    extra = list(signature.parameters.values())[len(standard) :]
    # A decorator's (*args, **kwargs) counts as two. A default such as device="cpu" is kept.
    if len(extra) == 1 and (extra[0].default is None or extra[0].default is extra[0].empty):
        if extra[0].kind is extra[0].KEYWORD_ONLY:
            return lambda *args: function(*args, **{extra[0].name: context}), True
        if _accepts(signature, len(standard) + 1):
            return lambda *args: function(*args, context), True
    if _accepts(signature, len(standard)):
        return function, False
    raise ModelError(f"The script's {name}{signature} has the wrong parameters. Write {wanted}.")


def _accepts(signature: inspect.Signature, arguments: int) -> bool:
    try:
        signature.bind(*range(arguments))
    except TypeError:
        return False
    return True
