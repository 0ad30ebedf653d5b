"""Telling a caller that the model does not take the shape of its input."""

import re
from typing import Any

import torch

from sageserve.backends.failures import complaint_in, is_out_of_memory
from sageserve.errors import BadRequest
from sageserve.logs.loggers import log

# torch has no error type for a wrong shape, so the text of these errors has to tell.
_COMPLAINTS = (RuntimeError, ValueError, AssertionError, IndexError, torch.jit.Error)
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
_SIZES = r"(?:-?\d+|\*)(?:(?:, | ?x ?| and )-?\d+)*"
_IN_TORCHS_WORDS = re.compile(
    "|".join(_SIZES.join(map(re.escape, phrase.split("#"))) for phrase in _TORCH_PHRASES)
)


def wrong_shape(data: Any, error: Exception) -> BadRequest | None:
    """Turn a model's error into a 400 if it is about the input's shape, or else return None."""
    if not isinstance(error, _COMPLAINTS) or is_out_of_memory(error):
        return None
    complaint = complaint_in(error)
    if isinstance(data, dict):
        data = tuple(data.values())
    inputs = data if type(data) is tuple else [data]
    shapes = " and ".join(str(list(each.shape)) for each in inputs if torch.is_tensor(each))
    if not shapes or not _ABOUT_SHAPES.search(complaint):
        return None
    if phrase := _IN_TORCHS_WORDS.search(complaint):
        reason = f": {phrase[0]:.500}"
    else:
        log.warning("The model raised %s: %.2000s", type(error).__name__, complaint)
        reason = ", and the log has its reason"
    return BadRequest(
        f"The model does not take an input of shape {shapes}{reason}. "
        "Send the shape that it was made for."
    )
