"""The default predict_fn: calls the model, and tells a caller when its input's shape is wrong."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from sageserve.backends.failures import is_out_of_memory, text_without_source
from sageserve.backends.pytorch.inputs import cast
from sageserve.backends.pytorch.signature import Input, Signature
from sageserve.errors import BadRequest, ModelError
from sageserve.logs.loggers import log

_Arguments = tuple[list[Any], dict[str, Any]]

# torch has no error type for a wrong shape, so the text of these errors has to tell.
_SHAPE_ERROR_TYPES = (RuntimeError, ValueError, AssertionError, IndexError, torch.jit.Error)
_ABOUT_SHAPES = re.compile(
    r"(?i)\b(shapes?|sizes?|dim(ension)?s?|channels|\dD input)\b|should contain \d+ elements"
    r"|normalized_shape|input_size|should be a \dD"
)
# A script's model can raise the same types with any text, even from within torch or TorchScript.
# So a caller is told only what matches one of torch's own phrases. Each # is a size or a shape.
_TORCH_PHRASES = (
    "mat1 and mat2 shapes cannot be multiplied (#)",
    "size mismatch, got input (#), mat (#), vec (#)",
    "The size of tensor a (#) must match the size of tensor b (#) at non-singleton dimension #",
    "The expanded size of the tensor (#) must match the existing size (#)",
    "Sizes of tensors must match except in dimension #. Expected size # but got size #",
    "Tensors must have same number of dimensions: got # and #",
    "shape '[#]' is invalid for input of size #",
    "Provided sizes [#] don't multiply up to the size of dim # (#)",
    "Dimension out of range (expected to be in range of [#], but got #)",
    "index # is out of bounds for dimension # with size #",
    "too many indices for tensor of dimension #",
    "expected input[#] to have # channels, but got # channels instead",
    "Expected #D (unbatched) or #D (batched) input to conv#d, but got input of size: [#]",
    "Kernel size: (#). Kernel size can't be greater than actual input size",
    "Calculated output size: (#). Output size is too small",
    "running_mean should contain # elements not #",
    "expected #D input (got #D input)",
    "expected #D or #D input (got #D input)",
    "expected input with shape [#], but got input of size[#]",
    "Expected number of channels in input to be divisible by num_groups",
    "got weight of shape [#] and input of shape [#]",
    "input.size(-1) must be equal to input_size. Expected #, got #",
    "was expecting embedding dimension of #, but got #",
    "shape[#] to be equal to #, but got #",
    "shape[#] to be <= #, but got #",
    "shape[#] to be >= #, but got #",
    "size()[#] == #",
    "size()[#] <= #",
    "size()[#] >= #",
)
_INTEGER_MASK = "Expected attn_mask dtype to be bool"
_SIZES = r"(?:-?\d+|\*)(?:(?:, | ?x ?| and )-?\d+)*"
_IN_TORCHS_WORDS = re.compile(
    "|".join(_SIZES.join(map(re.escape, phrase.split("#"))) for phrase in _TORCH_PHRASES)
)


class Predictor:
    """Calls a model without gradients, on data from the default input_fn or from a script's."""

    def __init__(
        self, signature: Signature, dtype: torch.dtype | None, device: torch.device
    ) -> None:
        self._signature = signature
        self._first = signature.first
        self._dtype = dtype
        self._device = device
        self._ready_dtype = None  # A tensor of this dtype on the CPU is passed as it is.
        if device.type == "cpu" and not self._first.by_name:
            self._ready_dtype = dtype or self._first.dtype or signature.float_dtype

    def predict(self, data: Any, model: Any) -> Any:
        if not callable(model):
            raise ModelError(
                f"model_fn returned a {type(model).__name__}, which cannot be called. "
                "Return the model itself, or define predict_fn(data, model)."
            )
        is_ready = type(data) is torch.Tensor and data.dtype is self._ready_dtype and data.is_cpu
        args, kwargs = ([data], {}) if is_ready else self._arrange(data)
        # Gradients are switched off directly. `no_grad` costs a sixth as much as a small model, and
        # the tensors of inference mode refuse the in-place edits that an output_fn may make.
        if had_gradients := torch.is_grad_enabled():
            torch._C._set_grad_enabled(False)
        try:
            return model(*args, **kwargs)
        except torch.cuda.OutOfMemoryError:
            raise
        except (RuntimeError, ValueError) as error:
            return self._retry_with_floats(model, args, kwargs, error)
        finally:
            if torch.is_grad_enabled() is not had_gradients:
                torch._C._set_grad_enabled(had_gradients)

    def _arrange(self, data: Any) -> _Arguments:
        """Spread data over the model's positional and keyword parameters."""
        if isinstance(data, torch.Tensor) and not self._first.by_name:
            return [self._fit(data, self._first)], {}
        inputs = self._signature.inputs
        if isinstance(data, Mapping) and self._signature.accepts(data):
            return self._arrange_named(data)
        if type(data) is not tuple or len(inputs) == 1:
            data = (data,)
        if any(item.by_name for item in inputs.values()) and len(data) == len(inputs):
            return self._arrange_named(dict(zip(inputs, data, strict=True)))
        return [self._fit(*pair) for pair in self._signature.positional(data)], {}

    def _arrange_named(self, data: Mapping[str, Any]) -> _Arguments:
        inputs = self._signature.inputs
        kwargs = {name: self._fit(data[name], inputs.get(name) or Input()) for name in data}
        return [kwargs.pop(name) for name, item in inputs.items() if item.by_position], kwargs

    def _fit(self, value: Any, target: Input, nested: bool = False) -> Any:
        """Give tensors the model's dtype and device, also just inside a container."""
        if isinstance(value, np.ndarray) and target.is_tensor and value.dtype.kind in "biufc":
            value = torch.from_numpy(value.astype(value.dtype.newbyteorder("="), order="C"))
        if isinstance(value, torch.Tensor):
            dtype = self._dtype or target.dtype
            if dtype is None and value.is_floating_point():
                dtype = self._signature.float_dtype
            value = cast(value, dtype or value.dtype)
            return value if value.device == self._device else value.to(self._device)
        if hasattr(value, "to"):  # Packed sequences, graphs and a tokenizer's output have this.
            return value.to(self._device)
        if type(value) is dict and not nested:
            return {name: self._fit(item, Input(), nested=True) for name, item in value.items()}
        if type(value) in (list, tuple) and not nested:
            anything = Input()
            return type(value)(self._fit(item, anything, nested=True) for item in value)
        return value

    def _retry_with_floats(
        self, model: Any, args: list[Any], kwargs: dict[str, Any], error: Exception
    ) -> Any:
        """Call the model again with floats, since integers may be features rather than ids.

        Whatever may be a mask is converted last, and never at attention's request. Attention adds a
        mask of floats to its scores, so 1.0 in place of true would give a wrong answer.
        """
        if self._dtype or self._first.dtype:
            raise error
        arguments: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
        names = dict(enumerate(self._signature.inputs))  # These name the positional arguments.
        ranks = {
            key: ("mask" in str(names.get(key, key)).lower(), value.dtype is torch.bool)
            for key, value in arguments.items()
            if _is_integer(value)
        }
        dtype, failure = self._signature.float_dtype or torch.float32, error
        for rank in sorted(set(ranks.values())):
            if _INTEGER_MASK in text_without_source(failure):
                raise BadRequest(
                    "The model's attention takes no mask of integers. Send true and false, or "
                    "floats that are to be added to its scores."
                ) from failure
            arguments |= {key: arguments[key].to(dtype) for key in ranks if ranks[key] == rank}
            positional = [arguments[index] for index in range(len(args))]
            try:
                return model(*positional, **{name: arguments[name] for name in kwargs})
            except (RuntimeError, ValueError) as next_failure:
                failure = next_failure
        raise error


def unwrapped(model: Any) -> Any:
    """Return a TorchScript module's `forward`, if it has no hooks, and any other model as it is.

    A module's search for hooks takes a seventh of a small model's time.
    """
    if not isinstance(model, torch.jit.ScriptModule):
        return model
    has_hooks = model._forward_pre_hooks or model._forward_hooks
    return model if has_hooks else getattr(model, "forward", model)


def _is_integer(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and not (value.is_floating_point() or value.is_complex())


def wrong_shape(data: Any, error: Exception) -> BadRequest | None:
    """Turn a model's error into a 400 if it is about the input's shape, or else return None."""
    if not isinstance(error, _SHAPE_ERROR_TYPES) or is_out_of_memory(error):
        return None
    text = text_without_source(error)
    if isinstance(data, dict):
        data = tuple(data.values())
    inputs = data if type(data) is tuple else [data]
    shapes = " and ".join(str(list(each.shape)) for each in inputs if torch.is_tensor(each))
    if not shapes or not _ABOUT_SHAPES.search(text):
        return None
    if phrase := _IN_TORCHS_WORDS.search(text):
        reason = f": {phrase[0]:.500}"
    else:
        log.warning("The model raised %s: %.2000s", type(error).__name__, text)
        reason = ", and the log has its reason"
    return BadRequest(
        f"The model does not take an input of shape {shapes}{reason}. "
        "Send the shape that it was made for."
    )
