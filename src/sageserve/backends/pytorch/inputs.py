"""Turns a decoded body into the tensors that a script's predict_fn or the model itself gets."""

from typing import Any

import numpy as np
import torch

from sageserve.backends.codecs.values import MAX_DIMENSIONS, Array, as_numbers
from sageserve.backends.pytorch.signature import Input, Signature
from sageserve.config.media_types import Format
from sageserve.errors import BadRequest

_TEXT = tuple(kind for kind in Format if kind.value.is_text)
_FLOAT64 = np.dtype(np.float64)
_OWN_HOOK = "or define input_fn or predict_fn in the inference script"


def cast(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Change a tensor's dtype. Floats may round, but an integer type must hold every value."""
    if tensor.dtype is dtype:
        return tensor
    if tensor.is_complex() and not dtype.is_complex:
        raise BadRequest(f"The model takes {dtype}, but the body is complex. Send real numbers.")
    result = tensor.float() if dtype is torch.float32 else tensor.to(dtype)  # `to` is slower.
    if not (dtype.is_floating_point or dtype.is_complex):
        changed = result.double() != tensor.double()
        if changed.any():
            raise BadRequest(
                f"The model takes {dtype}, which cannot hold {tensor.double()[changed][0].item()}. "
                "Send whole numbers within its range."
            )
    return result


@np.errstate(over="ignore")
def _from_array(array: Array, dtype: torch.dtype | None) -> torch.Tensor:
    if dtype is torch.float32 and array.dtype is _FLOAT64:  # NumPy rounds alike, and is quicker.
        return torch.from_numpy(array.astype(np.float32))
    try:
        tensor = torch.from_numpy(array)
    except TypeError:  # Before 2.3, torch has no unsigned type but uint8.
        raise BadRequest(
            f"torch {torch.__version__} has no tensors of {array.dtype}. Send another type."
        ) from None
    return cast(tensor, dtype) if dtype else tensor


def _is_numeric(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind in "biufc"


def _from_image(pixels: Array, dtype: torch.dtype) -> torch.Tensor:
    """Scale pixels to 0-1 for a floating-point dtype, and keep them at 0-255 for any other."""
    tensor = torch.from_numpy(pixels)
    return (tensor / 255).to(dtype) if dtype.is_floating_point else cast(tensor, dtype)


class _Inputs:
    """The dtype that the user has set, if any, and the device that inputs go to."""

    table_dtype: torch.dtype | None  # What a table in JSON becomes, whatever its numbers are.

    def __init__(self, dtype: torch.dtype | None, device: torch.device) -> None:
        self._dtype = dtype
        self._device = None if device.type == "cpu" else device

    def place(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor if self._device is None else tensor.to(self._device)


class ScriptInputs(_Inputs):
    """Makes the inputs of a script's own predict_fn.

    Existing scripts rely on what sagemaker-pytorch-inference gave them: float32 for any text, and a
    vector for a CSV of one row or column.
    """

    def __init__(self, dtype: torch.dtype | None, device: torch.device) -> None:
        super().__init__(dtype, device)
        self.table_dtype = dtype or torch.float32

    def convert(self, value: Any, kind: Format) -> Any:
        if kind is Format.IMAGE:
            return self.place(_from_image(value, self._dtype or torch.float32))
        if kind in _TEXT:
            return self._tensor(value.squeeze() if kind is Format.CSV else value, torch.float32)
        if kind is Format.NPZ and isinstance(value, dict):
            return {name: self._tensor(item) for name, item in value.items()}
        if kind is Format.NPZ and isinstance(value, tuple):
            return tuple(map(self._tensor, value))
        return self._tensor(value)

    def _tensor(self, value: Any, default: torch.dtype | None = None) -> Any:
        if not _is_numeric(value):
            return value
        return self.place(_from_array(value, self._dtype or default))


class ModelInputs(_Inputs):
    """Makes the inputs of the default predict_fn, as the model's signature asks for them."""

    def __init__(
        self, signature: Signature, dtype: torch.dtype | None, device: torch.device
    ) -> None:
        super().__init__(dtype, device)
        self._signature = signature
        self._first = signature.first
        self._float = signature.float_dtype or torch.float32
        self._needs_several = sum(item.required for item in signature.inputs.values()) > 1
        default = None if signature.starts_with_embedding else self._float
        takes_tensor = self._first.is_tensor is not False and not self._needs_several
        self.table_dtype = (dtype or self._first.dtype or default) if takes_tensor else None

    def convert(self, value: Any, kind: Format) -> Any:
        if isinstance(value, list) and kind is Format.JSON_LINES and self._first.is_tensor:
            value = _by_column(value)
        if isinstance(value, dict):
            return self._keywords(value, kind in _TEXT)
        if isinstance(value, tuple):
            pairs = self._signature.positional(value)
            return tuple(self._argument(item, target, is_text=False) for item, target in pairs)
        if self._needs_several:
            raise BadRequest(
                f"The model takes the inputs {list(self._signature.inputs)}, but the body holds "
                f"one. Name them in a JSON object or an NPZ file, {_OWN_HOOK}."
            )
        if kind is Format.IMAGE:
            return self.place(_from_image(value, self._dtype or self._first.dtype or self._float))
        return self._argument(value, self._first, kind in _TEXT, is_alone=True)

    def _keywords(self, values: dict[Any, Any], is_text: bool) -> dict[Any, Any]:
        inputs = self._signature.inputs
        if not self._signature.accepts(values):
            if self._first.is_tensor is not None or self._needs_several:
                raise BadRequest(
                    f"The body names the inputs {list(values)[:20]!r:.300}, but the model takes "
                    f"{list(inputs)}. Use those names, {_OWN_HOOK}."
                )
            inputs = {}  # The model takes the whole object as one argument.
        return {
            name: self._argument(value, inputs.get(name) or Input(name), is_text)
            for name, value in values.items()
        }

    def _argument(self, value: Any, target: Input, is_text: bool, is_alone: bool = False) -> Any:
        """Convert the value for one parameter. `is_alone` says that it is the whole body."""
        if target.is_tensor is False:
            return value.tolist() if isinstance(value, np.ndarray) else value
        array = value
        if not isinstance(value, np.ndarray) and (target.is_tensor or isinstance(value, list)):
            array = as_numbers(value)
        if _is_numeric(array):
            return self.place(self._tensor(array, target, is_text, is_alone))
        if target.is_tensor and (target.required or value is not None):
            raise BadRequest(
                f"The model's input {target.name!r} must be an array of numbers, with rows of "
                f"equal length, no strings or nulls, and at most {MAX_DIMENSIONS} dimensions. "
                f"Send one, {_OWN_HOOK}."
            )
        return value.tolist() if isinstance(value, np.ndarray) else value

    def _tensor(self, array: Array, target: Input, is_text: bool, is_alone: bool) -> torch.Tensor:
        """Give an array its dtype, by the rules in docs/reference/content-types.md."""
        if dtype := self._dtype or target.dtype:
            return _from_array(array, dtype)
        kind = array.dtype.kind
        if is_alone and self._signature.starts_with_embedding and _are_whole(array):
            return torch.from_numpy(array).long()
        # Among named inputs, ids and masks stand beside features, so each keeps its kind.
        if is_text and (is_alone or kind == "f"):
            return _from_array(array, self._float)
        return _from_array(array, self._signature.float_dtype if kind == "f" else None)


def _are_whole(array: Array) -> bool:
    if array.dtype.kind != "f":
        return array.dtype.kind in "iu"
    with np.errstate(all="ignore"):
        return bool((array.astype(np.int64) == array).all())


def _by_column(records: list[Any]) -> Any:
    """Turn lines that are objects with the same keys into one object with a row for each line."""
    first = records[0]
    if all(isinstance(record, dict) and record.keys() == first.keys() for record in records):
        return {name: [record[name] for record in records] for name in first}
    return records
