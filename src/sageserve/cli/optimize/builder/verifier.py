"""Compare an artifact with its original on calls that its export has not seen."""

import dataclasses
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch

from sageserve.backends.runtimes.artifact import Artifact
from sageserve.backends.runtimes.calls import CallSignature, Tensors, Unsupported, holds, shapes_of
from sageserve.backends.runtimes.probe import error_of, has_nan
from sageserve.cli.optimize.builder.target import DynamicAxis, ExportTarget, resized

# Floats are tried scaled by each of these factors, and may then err by so many tolerances.
_FACTORS = {-3: 1, 0.01: 1, 1000: 100}
_MAX_BATCH = 256  # A quantized artifact must take a batch of any size up to this.
_MIN_CHECKED_SIZE = 2**16  # The conditions on an axis are evaluated at least up to this size.
_HUGE_ID = 10**7


@dataclasses.dataclass(frozen=True)
class Verifier:
    """Checks the artifacts of one `forward`, and narrows the calls that each may take."""

    target: ExportTarget
    tolerance: float

    def verified_signature(
        self, artifact: Artifact, signature: CallSignature, example: Tensors
    ) -> CallSignature:
        """Return the calls that an exact artifact gets right, or raise if it cannot be trusted."""
        for axis in self.target.axes:
            signature = self._with_size_1(signature, axis, example)
        calls = (each for each in self.target.calls if signature.takes_shapes(shapes_of(each)))
        typical = next(calls, example)
        signature = self._without_wrong_size_1(artifact, signature, typical)
        if not signature.takes_shapes(shapes_of(typical)):
            typical = example
        for what, call, margin in self._trials(typical):
            if difference := self._difference(artifact, signature, call, margin):
                shapes = " and ".join(str(list(shape)) for shape in shapes_of(call))
                raise Unsupported(f"on {what}, of shape {shapes}, {difference}")
        for axis in self.target.axes:
            signature = self._with_plain_range(signature, axis)
        return signature

    def keeps_rows_apart(self) -> bool:
        """Whether the original's first axes are rows, whose answers do not depend on each other."""
        return self._rows_difference(lambda call: self.target.flat(*call)) <= self.tolerance

    def require_own_rows(self, artifact: Artifact, signature: CallSignature) -> None:
        """Raise unless a quantized artifact gives a row the same answer in any batch."""
        call = self.target.calls[0]
        for rows in range(1, _MAX_BATCH + 1):
            if not signature.takes_shapes(tuple((rows, *each.shape[1:]) for each in call)):
                if self.target.answer(resized(call, {self.target.axes[0]: rows})) is None:
                    break
                raise Unsupported(f"a batch of {rows} would get other answers, from the original")
        if self._rows_difference(artifact) > self.tolerance:
            raise Unsupported("a row's answer would depend on who shares its batch")

    def _rows_difference(self, run: Callable[[Tensors], Tensors]) -> float:
        """Compare a call's rows alone with the same rows among others, which are larger."""
        target, call = self.target, self.target.calls[0]
        if not target.axes or len(target.axes[0].tensors) != len(call):
            return float("inf")
        rows = target.axes[0].size_in(call)
        joined = resized(call, {target.axes[0]: 2 * rows + 3})
        for each in joined:
            each[rows:] = each[rows:].roll(1, -1) * (2 if each.is_floating_point() else 1)
        try:
            alone, together = run(call), run(joined)
            if any(len(each) != len(joined[0]) for each in together):
                return float("inf")
            return error_of([each[:rows] for each in together], alone, target.scales)
        except Exception:
            return float("inf")

    def _with_size_1(
        self, signature: CallSignature, axis: DynamicAxis, example: Tensors
    ) -> CallSignature:
        """Let an axis have the size 1, if the model then runs the same operations.

        torch's own operators often rule that size out, only because they test for it.
        """
        one, two, three = (resized(example, {axis: size}) for size in (1, 2, 3))
        taken = [signature.takes_shapes(shapes_of(call)) for call in (one, two, three)]
        if taken != [False, True, True] or self._call_trace(one) != self._call_trace(two):
            return signature
        broken = [
            each for each in _conditions_on(axis, signature) if not holds(each, {axis.name: 1})
        ]
        eased = {each: f"{axis.name} == 1 or {each}" for each in broken}
        conditions = [eased.get(each, each) for each in signature.conditions]
        return dataclasses.replace(signature, conditions=conditions)

    def _with_plain_range(self, signature: CallSignature, axis: DynamicAxis) -> CallSignature:
        """Replace an axis's conditions by a range, if the sizes that they allow have no gap."""
        if not (own := _conditions_on(axis, signature)):
            return signature
        tried = range(1, max(_MIN_CHECKED_SIZE, 4 * self.target.trial_sizes(axis)[-1]) + 1)
        sizes = [size for size in tried if all(holds(each, {axis.name: size}) for each in own)]
        if not sizes or len(sizes) != sizes[-1] - sizes[0] + 1:
            return signature
        rule = f"{axis.name} <= {sizes[-1]}"
        others = [each for each in signature.conditions if each not in own]
        conditions = [*others, f"{sizes[0]} <= {rule}" if sizes[0] > 1 else rule]
        return dataclasses.replace(signature, conditions=conditions)

    def _call_trace(self, call: Tensors) -> list[object]:
        """List the functions of torch that the original calls, and whether it then answers."""
        with _FunctionLog() as log:
            is_answered = self.target.answer(call) is not None
        return [*log.functions, is_answered]

    def _without_wrong_size_1(
        self, artifact: Artifact, signature: CallSignature, typical: Tensors
    ) -> CallSignature:
        """Leave a size of 1 to the original where the artifact errs, as it may after `squeeze`."""
        axes = [axis for axis in self.target.axes if _is_dynamic(axis, signature)]
        if not axes:
            return signature
        larger = resized(typical, {axis: max(axis.size_in(typical), 2) for axis in axes})
        for chosen in [*([axis] for axis in axes), axes]:  # Each axis alone, and then all at once.
            calls = (resized(start, dict.fromkeys(chosen, 1)) for start in (larger, typical))
            if any(self._difference(artifact, signature, call) for call in calls):
                rule = " or ".join(f"{axis.name} > 1" for axis in chosen)
                signature = dataclasses.replace(signature, conditions=[*signature.conditions, rule])
        return signature

    def _trials(self, typical: Tensors) -> Iterator[tuple[str, Tensors, float]]:
        """Yield calls, each with its name and the factor by which it may round worse."""
        target = self.target
        for call in target.some_calls:
            yield "a sample", call, 1
        for axis in target.axes:
            for size in target.trial_sizes(axis):
                yield "another size", resized(typical, {axis: size}), 1
        larger = resized(typical, {axis: axis.size_in(typical) + 2 for axis in target.axes})
        for call in (typical, larger):
            for padded in _padded(call):
                yield "padding", padded, 1
            if any(each.is_floating_point() for each in call):
                for factor, margin in _FACTORS.items():
                    scaled = [each * factor if each.is_floating_point() else each for each in call]
                    yield f"values {factor} times as large", scaled, margin
        if target.device.type == "cpu":  # On a GPU, an index out of range would break CUDA.
            yield "huge ids", [t + _HUGE_ID if t.dtype is torch.int64 else t for t in typical], 1

    def _difference(
        self, artifact: Artifact, signature: CallSignature, call: Tensors, margin: float = 1
    ) -> str | None:
        """Say how the artifact errs on a call. One that it refuses would go to the original."""
        if not (signature.takes_shapes(shapes_of(call)) and signature.takes_values(call)):
            return None
        wanted = self.target.answer(call)
        if wanted is None and self.target.device.type != "cpu":
            return None
        try:
            got = artifact(call)
        except Exception:
            return None
        if has_nan(got):
            return None
        if wanted is None:
            return "it answers where the original raises"
        error = error_of(got, wanted, self.target.scales)
        if error > margin * self.tolerance:
            return f"it differs by {error:.1e} of the largest output"
        return None


def _conditions_on(axis: DynamicAxis, signature: CallSignature) -> list[str]:
    """List the conditions that name only this axis."""
    return [each for each in signature.conditions if {*re.findall(r"\bn\d+", each)} == {axis.name}]


def _is_dynamic(axis: DynamicAxis, signature: CallSignature) -> bool:
    return signature.shapes[axis.tensors[0]][axis.dim] == axis.name


def _padded(call: Tensors) -> Iterator[Tensors]:
    """Yield a call with zeros or ones in the second half of some rows, in one tensor and in all.

    A mask may mark padding by either value. Some layers take another branch for a padded input,
    which an export does not see.
    """

    def pad(tensor: torch.Tensor, value: int) -> torch.Tensor:
        tensor = tensor.clone()
        rows = tensor if tensor.ndim > 1 else tensor.view(1, -1)
        rows[-1, (rows.shape[1] + 1) // 2 :] = value
        return tensor

    for value in (0, 1):
        yield [pad(each, value) for each in call]
        if len(call) > 1:
            for number in range(len(call)):
                yield [*call[:number], pad(call[number], value), *call[number + 1 :]]


class _FunctionLog(torch.overrides.TorchFunctionMode):
    """Notes each call of torch with its floats. Its integers may be sizes, which do differ."""

    def __init__(self) -> None:
        self.functions: list[object] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        floats = [each for each in (*args, *(kwargs or {}).values()) if type(each) is float]
        self.functions.append((func, floats))
        return func(*args, **(kwargs or {}))
