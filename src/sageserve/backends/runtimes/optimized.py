"""Has a model's `forward` computed by the artifact that `sageserve optimize` has made for it.

The original stays loaded. It takes every call that the artifact was not made for, and all of them
if the artifact no longer fits the model or the host.
"""

import contextlib
import functools
import os
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

import torch
from torch.utils import _pytree as pytree

from sageserve.backends.failures import is_out_of_memory
from sageserve.backends.interface import Runtime
from sageserve.backends.pytorch.compiled import is_compiled
from sageserve.backends.pytorch.placement import CPU, input_device
from sageserve.backends.runtimes.artifact import Artifact, Host, load_artifact
from sageserve.backends.runtimes.calls import (
    CallSignature,
    ForwardCall,
    Tensors,
    Unsupported,
    shapes_of,
)
from sageserve.backends.runtimes.onnx_model import OnnxModel
from sageserve.backends.runtimes.probe import Probe, error_of, has_nan
from sageserve.backends.runtimes.state import ModuleState, refuse_hooks
from sageserve.errors import SageserveError
from sageserve.logs.loggers import Throttle, log
from sageserve.models.files import digest_of
from sageserve.models.optimized import FOLDER, NOT_USED, ArtifactRecord, describe_shapes

_MAX_REASONS = 20
_TENSOR = object()  # The place of a tensor in an output.


def use_artifact(root: Path, has_script: bool, model: Any) -> None:
    """Give a model the artifact in its folder, if there is one, or log why it cannot be used."""
    if not os.path.lexists(root / FOLDER):
        return
    try:
        record = ArtifactRecord.read(root / FOLDER)
        _install(root, record, find_module(model), has_script)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        is_explained = isinstance(error, Unsupported | SageserveError)
        reason = str(error) if is_explained else f"it fails with {type(error).__name__}: {error}"
        log.warning(
            "%s, because %.500s. The original model answers. To regain the speed, run `sageserve "
            "optimize` in this image, on this kind of machine.",
            NOT_USED,
            " ".join(reason.split()).rstrip("."),
        )
    else:
        log.info("The model's forward is computed by its optimized artifact: %s.", record.name)


def find_module(model: Any) -> torch.nn.Module:
    """Return the model's one module, which may lie in a container, a pipeline or another object."""
    if isinstance(model, OnnxModel) or is_compiled(model):
        raise Unsupported("it is already an ONNX file or an AOTInductor package")
    if isinstance(model, torch.nn.Module):
        return _network_of(model)
    members = model if isinstance(model, dict | tuple | list) else getattr(model, "__dict__", ())
    members = members.values() if isinstance(members, dict) else members
    found = {id(each): each for each in members if isinstance(each, torch.nn.Module)}
    with_weights = [each for each in found.values() if each.state_dict()] or [*found.values()]
    if len(with_weights) != 1:
        count = f"{len(with_weights)} modules" if with_weights else "no nn.Module"
        raise Unsupported(f"model_fn's {type(model).__name__} holds {count}, and one is needed")
    return _network_of(with_weights[0])


def _network_of(module: torch.nn.Module) -> torch.nn.Module:
    """Look inside sentence-transformers' models, whose `forward` edits a dict of features."""
    if not type(module).__module__.startswith("sentence_transformers."):
        return module
    return next((each for each in module.modules() if hasattr(type(each), "base_model")), module)


def set_forward(module: torch.nn.Module, forward: Callable[..., Any]) -> None:
    """Replace one module's `forward`. Callers still see the original's parameters."""
    vars(module)["forward"] = functools.update_wrapper(forward, module.forward, updated=())


class OutputStructure:
    """The containers and constants around the tensors that a `forward` returns."""

    def __init__(self, example: Any) -> None:
        leaves, self._structure = pytree.tree_flatten(example)
        for leaf in leaves:
            # Any other value, such as a number, could depend on the call.
            if not isinstance(leaf, torch.Tensor | str | None):
                raise Unsupported(f"its forward returns a value of type {type(leaf).__name__}")
        self._leaves = [_TENSOR if torch.is_tensor(leaf) else leaf for leaf in leaves]

    def unflatten(self, tensors: Tensors) -> Any:
        """Put new tensors in the places of the example's."""
        rest = iter(tensors)
        leaves = [next(rest) if leaf is _TENSOR else leaf for leaf in self._leaves]
        return pytree.tree_unflatten(leaves, self._structure)


def tensors_in(output: Any) -> list[torch.Tensor]:
    return [each for each in pytree.tree_flatten(output)[0] if torch.is_tensor(each)]


@contextlib.contextmanager
def in_modes(module: torch.nn.Module, training: Collection[str]) -> Iterator[None]:
    """Have only these layers in training mode. A script may call `eval` as late as predict_fn."""
    layers = [(name, each) for name, each in module.named_modules() if hasattr(each, "training")]
    before = [each.training for _, each in layers]
    for name, each in layers:
        each.training = name in training
    try:
        yield
    finally:
        for (_, each), was_training in zip(layers, before, strict=True):
            each.training = was_training


def _install(root: Path, record: ArtifactRecord, module: torch.nn.Module, has_script: bool) -> None:
    """Replace the module's `forward`, or raise with the reason why that would not be safe."""
    refuse_hooks(module)
    device = input_device(module, CPU)
    Host.of(device).require_like(Host(**record.host), record.file)
    for name, digest in record.files.items():
        if not (root / name).is_file() or digest_of(root / name) != digest:
            raise Unsupported(f"{name} has changed since it was made")
    with in_modes(module, record.training), torch.no_grad():
        state = ModuleState(module, record.attributes)
        # A part that only one side has comes from another version of a library, or another folder.
        for label, digest in state.digests().items():
            if record.module.get(label, digest) != digest:
                raise Unsupported(f"there has been a change to {label} since it was made")
        artifact = load_artifact(root / FOLDER / record.file, device)
        probe, signature = Probe(**record.probe), CallSignature(**record.signature)
        args, kwargs = ForwardCall(signature.structure, probe.tensors(device)).arguments()
        output = module.forward(*args, **kwargs)
        if not probe.is_unchanged(wanted := tensors_in(output)):
            raise Unsupported("the model answers a trial call otherwise than when it was made")
        got = artifact(probe.tensors(device))
        if error_of(got, wanted) > probe.artifact_tolerance:
            raise Unsupported("it answers a trial call otherwise than the model, on this host")
    # Without a script, nothing can change the module later.
    watched = state if has_script else None
    forward = OptimizedForward(
        module.forward, artifact, record, OutputStructure(output), device, watched
    )
    set_forward(module, forward)


class OptimizedForward:
    """Stands in for a module's `forward`. Several threads may call it at once."""

    def __init__(
        self,
        original: Callable[..., Any],
        artifact: Artifact,
        record: ArtifactRecord,
        outputs: OutputStructure,
        device: torch.device,
        state: ModuleState | None,
    ) -> None:
        self.runtime = Runtime(is_exact=record.is_exact)
        self._original = original
        self._artifact = artifact
        self._signature = CallSignature(**record.signature)
        self._shapes = describe_shapes(record.signature)
        # A quantized answer must not become the original's just because of a neighbour's values.
        self._chooses_by_row = record.keeps_rows_apart and not record.is_exact
        self._outputs = outputs
        self._device = device
        self._state = state
        self._reasons = Throttle(max_keys=_MAX_REASONS)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return self._outputs.unflatten(self._compute(ForwardCall.of(args, kwargs)))
        except Unsupported as error:
            reason = str(error)
        except Exception as error:  # The original will raise its own error for a bad input.
            reason = f"the artifact has failed on it with {type(error).__name__}"
        if self._reasons.allow(reason):
            log.info("A call runs on the original model, because %s.", reason)
        return self._original(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        """Offer what a TorchScript method has, such as its schema."""
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._original, name)

    def _compute(self, call: ForwardCall) -> Tensors:
        """Answer a call with the artifact, or raise `Unsupported` if the original must."""
        signature = self._signature
        if call.structure != signature.structure:
            raise Unsupported("its arguments or their dtypes are not those of the samples")
        if not signature.takes_shapes(shapes_of(call.tensors)):
            raise Unsupported(f"the artifact takes only the shapes {self._shapes}")
        is_elsewhere = any(tensor.device != self._device for tensor in call.tensors)
        if is_elsewhere or torch._C._is_any_autocast_enabled():
            raise Unsupported("it is under autocast, or on another device")
        if self._state and (changed := self._state.change()):
            raise Unsupported(f"there has been a change to {changed}")
        if signature.takes_values(call.tensors):
            outputs = self._artifact(call.tensors)
            if self.runtime.is_exact and has_nan(outputs):  # The original may raise instead.
                raise Unsupported("the artifact has answered it with NaN")
            return outputs
        if self._chooses_by_row:
            rows = zip(*(torch.split(each, 1) for each in call.tensors), strict=True)
            if any(usual := list(map(signature.takes_values, rows))):
                return self._compute_by_row(call, torch.tensor(usual, device=self._device))
        raise Unsupported("it has NaN, a negative index or values beyond the calibrated range")

    def _compute_by_row(self, call: ForwardCall, is_usual: torch.Tensor) -> Tensors:
        """Give the usual rows the artifact's answers, and the others the original's."""
        args, kwargs = call.arguments()
        outputs = [each.clone() for each in tensors_in(self._original(*args, **kwargs))]
        usual = self._artifact([each[is_usual] for each in call.tensors])
        for output, rows in zip(outputs, usual, strict=True):
            output[is_usual] = rows
        return outputs
