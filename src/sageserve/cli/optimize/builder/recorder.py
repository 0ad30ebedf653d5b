"""Watch a model's `forward` answer the samples, and refuse one that no artifact can replace."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from sageserve.backends.interface import Runtime
from sageserve.backends.runtimes.calls import ForwardCall, Unsupported
from sageserve.backends.runtimes.optimized import OutputStructure, find_module, set_forward
from sageserve.backends.runtimes.state import ModuleState, refuse_hooks
from sageserve.cli.optimize.builder.side_effects import noting_side_effects

_MAX_CALLS = 64
_THOROUGH_CALLS = 3  # For so many calls, attributes that `forward` only writes are watched too.


class Recorder:
    """Stands in for a module's `forward`, and keeps its calls."""

    runtime = Runtime(is_exact=False)  # A backend then makes only plain calls.

    def __init__(self, model: Any) -> None:
        self.module = find_module(model)
        refuse_hooks(self.module)
        self.calls: list[ForwardCall] = []
        self.attributes: set[str] = set()  # The names that `forward` has read on any layer.
        self.training: list[str] = []  # The names of the layers that are in training mode.
        self._is_recording = False
        self._state: ModuleState | None = None
        self._first_digests: tuple[ModuleState, dict[str, str]] | None = None
        self._refusal: Unsupported | None = None
        self._unusable: Unsupported | None = None  # Why some call could not be kept.
        self._original = self.module.forward
        self._had_instance_forward = "forward" in vars(self.module)
        set_forward(self.module, self)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not self._is_recording or self._refusal:
            return self._original(*args, **kwargs)
        self._is_recording = False  # `forward` may call itself.
        try:
            return self._record(args, kwargs)
        finally:
            self._is_recording = True

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """Record a block's calls. Afterwards the module has its own `forward` back."""
        self._is_recording = True
        yield
        vars(self.module)["forward"] = self._original
        if not self._had_instance_forward:
            del vars(self.module)["forward"]
        if self._refusal:
            raise self._refusal
        refuse_hooks(self.module)
        if not self.calls:
            raise self._unusable or Unsupported(
                f"no sample leads to a call of {type(self.module).__name__}'s forward. If the "
                "script calls another method, have model_fn return the module that does the work"
            )
        assert self._first_digests
        state, digests = self._first_digests
        for label, digest in state.digests().items():  # An edit of `.data` shows only here.
            if digests.get(label) != digest:
                raise _changing_state(label)

    @contextlib.contextmanager
    def noting_attributes(self) -> Iterator[None]:
        """Note the name of each attribute that a block reads on any module."""

        def read(module: torch.nn.Module, name: str) -> Any:
            self.attributes.add(name)
            return object.__getattribute__(module, name)

        torch.nn.Module.__getattribute__ = read  # type: ignore[method-assign, assignment]
        try:
            yield
        finally:
            del torch.nn.Module.__getattribute__

    def _record(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Make a call. A refusal is kept for later, since a script could catch an exception."""
        try:
            call = _usable_call(args, kwargs)
        except Unsupported as reason:
            self._unusable = reason
            return self._original(*args, **kwargs)
        copy = call._replace(tensors=[each.clone() for each in call.tensors])
        whole = ModuleState(self.module) if len(self.calls) < _THOROUGH_CALLS else None
        changed_before = self._state and self._state.change()
        with self.noting_attributes(), noting_side_effects() as effects:
            output = self._original(*args, **kwargs)
        try:
            if changed := changed_before or (whole and whole.change()):
                raise _changing_state(changed)
            if not _is_unchanged(copy, args, kwargs):
                raise Unsupported("its forward edits its arguments, which an artifact would not do")
            if effects and self.calls:  # Only the first call may have something to set up.
                raise Unsupported(
                    f"its forward {effects[0]}, which an artifact would not do again. Do that in "
                    "a hook and pass forward a tensor, or time it with time.perf_counter"
                )
            OutputStructure(output)
        except Unsupported as refusal:
            self._refusal = refusal
        self._keep(copy)
        return output

    def _keep(self, call: ForwardCall) -> None:
        """Keep a call, and the module's state after it for the next call to be compared with."""
        if len(self.calls) < _MAX_CALLS:
            self.calls.append(call)
        if self._state and (changed := self._state.change()):
            self._refusal = _changing_state(changed)
        self._state = ModuleState(self.module, self.attributes)
        self._first_digests = self._first_digests or (self._state, self._state.digests())
        layers = self.module.named_modules()
        self.training = [name for name, each in layers if getattr(each, "training", False)]


def _usable_call(args: tuple[Any, ...], kwargs: dict[str, Any]) -> ForwardCall:
    call = ForwardCall.of(args, kwargs)
    if torch._C._is_any_autocast_enabled():
        raise Unsupported("its forward runs under autocast. Convert the module's type instead")
    if not call.tensors or any(not each.numel() or each.is_complex() for each in call.tensors):
        raise Unsupported("its forward gets no tensor, or one that is empty or complex")
    return call


def _is_unchanged(copy: ForwardCall, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    try:
        call = ForwardCall.of(args, kwargs)
    except Unsupported:
        return False
    return call.structure == copy.structure and all(
        old.shape == new.shape and old.isclose(new, 0, 0, equal_nan=True).all()
        for old, new in zip(copy.tensors, call.tensors, strict=True)
    )


def _changing_state(label: str) -> Unsupported:
    return Unsupported(
        f"it has state that changes between calls, which an artifact would freeze: {label}. Set "
        "that once in model_fn, pass it to forward as a tensor, or call eval() if it is training"
    )
