"""The functions that a script defines, each bound so that it takes just its standard arguments."""

import asyncio
import inspect
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from sageserve.backends.script.event_loop import EventLoop
from sageserve.backends.script.misspellings import is_misspelling, is_unused, nearest_hook
from sageserve.errors import ModelError, SageserveError

SIGNATURES = {
    "pre_model_fn": ("model_dir",),
    "model_fn": ("model_dir",),
    "model_warmup_fn": ("model_dir", "model"),
    "input_fn": ("body", "content_type"),
    "predict_fn": ("data", "model"),
    "batch_predict_fn": ("inputs", "model"),
    "output_fn": ("prediction", "accept"),
    "transform_fn": ("model", "body", "content_type", "accept"),
    "stream_fn": ("messages", "model"),
}
_EXCLUDED_BY_TRANSFORM = ("input_fn", "predict_fn", "batch_predict_fn", "output_fn")


@dataclass(frozen=True)
class Hook:
    call: Callable[..., Any]
    takes_context: bool
    is_async: bool  # As far as its definition tells. A plain one may return a coroutine too.


def find_hooks(script: ModuleType | None, context: Any, loop: EventLoop) -> dict[str, Hook]:
    found = {name: getattr(script, name, None) for name in SIGNATURES}
    if _fault_in_stream_fn(script):
        del found["stream_fn"]
    hooks = {name: _hook(name, fn, context, loop) for name, fn in found.items() if fn is not None}
    clashing = [name for name in _EXCLUDED_BY_TRANSFORM if name in hooks]
    if "transform_fn" in hooks and clashing:
        raise ModelError(
            f"The script defines transform_fn and also {', '.join(clashing)}. transform_fn "
            "replaces the input, predict and output hooks, so remove one or the other."
        )
    if script:
        _refuse_misspelt_hooks(script, hooks)
    return hooks


def warnings_about(script: ModuleType) -> Iterator[str]:
    """For a script with no hooks, and for each function that is named almost like a missing one."""
    if all(getattr(script, name, None) is None for name in SIGNATURES):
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
    """Each public callable that is named almost like a missing hook, with that hook's name."""
    for name, value in vars(script).items():
        if name in SIGNATURES or name.startswith("_") or not callable(value):
            continue
        if (hook := nearest_hook(name, SIGNATURES)) and not hasattr(script, hook):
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


def _fault_in_stream_fn(script: ModuleType | None) -> ModelError | None:
    """It is no failure, since a script may have a helper of that name."""
    try:
        if (function := getattr(script, "stream_fn", None)) is not None:
            _bind("stream_fn", function, None)
    except ModelError as fault:
        return fault
    return None


def _hook(name: str, function: Any, context: Any, loop: EventLoop) -> Hook:
    (call, takes_context), settle = _bind(name, function, context), loop.settle
    inner = inspect.unwrap(function)
    is_async = inspect.iscoroutinefunction(inner) or inspect.isasyncgenfunction(inner)

    def run(*args: Any) -> Any:
        try:
            return settle(call(*args))
        except asyncio.CancelledError as error:  # As a BaseException, it would end the worker.
            raise SageserveError(f"{name} awaited a task that was cancelled.") from error

    return Hook(run, takes_context, is_async)


def _bind(name: str, function: Any, context: Any) -> tuple[Callable[..., Any], bool]:
    """The function of the standard arguments, and whether it gets the context."""
    standard = SIGNATURES[name]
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
