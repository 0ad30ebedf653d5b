"""NPY, NumPy's file format for one array."""

import io
import math
import sys
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch

from sageserve.backends.codecs.quiet import no_warnings
from sageserve.backends.codecs.text import Body
from sageserve.backends.codecs.values import (
    MAX_DIMENSIONS,
    Array,
    as_numbers,
    to_numpy,
    without_tensors,
)
from sageserve.errors import BadRequest

MAX_HEADER_BYTES = 4096
MAX_EMPTY_EXTENT = 2**16  # An array with no bytes still costs time for each of its empty rows.

_MAGIC = b"\x93NUMPY"
_WIDEST = {"f": np.float64, "i": np.int64, "u": np.int64, "c": np.complex128}
_TENSOR_TYPES = "?bBhHiIlLqQefdFD"


class _Header(NamedTuple):
    shape: tuple[int, ...]
    fortran_order: bool
    dtype: np.dtype[Any]


def read_npy(body: Body, *, allow_pickle: bool) -> Any:
    """A writable array in C order and this machine's byte order."""
    if len(body) < 12 or not body.startswith(_MAGIC):
        raise _invalid("it does not start like one")
    length_end = 10 if body[6] == 1 else 12
    start = length_end + int.from_bytes(body[8:length_end], "little")
    if start > MAX_HEADER_BYTES:
        raise _invalid(f"its header is longer than {MAX_HEADER_BYTES} bytes")
    shape, fortran_order, dtype = _parse_header(bytes(body[:start]))
    if dtype.hasobject:
        return _unpickle(body, allow_pickle)
    count = math.prod(shape)
    if count * dtype.itemsize > len(body) - start:
        raise _invalid(f"shape {shape} of {dtype} needs more than its {len(body) - start} bytes")
    array = np.ndarray(shape, dtype, body, start, order="F" if fortran_order else "C")
    # A copy, because hooks edit in place and a retried batch reads the body again.
    array = array.astype(dtype.newbyteorder("="), order="C")
    if dtype.kind == "U" and (array.reshape(-1).view(np.uint32) > sys.maxunicode).any():
        raise _invalid("its strings are not Unicode")
    return array


def to_npy(prediction: Any, *, widen: bool) -> bytes:
    """With `widen`, a bare tensor leaves as float64 or int64, which existing clients expect."""
    array = to_array(prediction)
    if widen and isinstance(prediction, torch.Tensor) and array.dtype != np.uint64:
        array = array.astype(_WIDEST.get(array.dtype.kind, array.dtype), copy=False)
    file = io.BytesIO()
    np.save(file, np.asarray(array, order="C"))
    return file.getvalue()


def to_array(prediction: Any) -> Array:
    """What does not fit one rectangular array becomes an array of objects."""
    if isinstance(prediction, torch.Tensor):
        return to_numpy(prediction)
    prediction = without_tensors(prediction)
    try:
        return np.asarray(prediction)
    except ValueError:
        return np.fromiter(prediction, object)


@lru_cache(maxsize=64)  # A header costs more than the rest of a small request, and shapes repeat.
def _parse_header(head: bytes) -> _Header:
    file = io.BytesIO(head)
    try:
        with no_warnings:
            if np.lib.format.read_magic(file) == (1, 0):
                header = _Header(*np.lib.format.read_array_header_1_0(file))
            else:
                header = _Header(*np.lib.format.read_array_header_2_0(file))
    except Exception:  # The header is Python source, so nearly any error is possible.
        raise _invalid("its header cannot be read") from None
    shape, _, dtype = header
    if len(shape) > MAX_DIMENSIONS or any(type(size) is not int or size < 0 for size in shape):
        raise _invalid(f"its shape must be at most {MAX_DIMENSIONS} sizes, none negative")
    if 0 in shape and math.prod(filter(None, shape)) > MAX_EMPTY_EXTENT:
        raise _invalid(f"it is empty, yet claims the shape {shape!r:.100}")
    if dtype.char not in _TENSOR_TYPES + "USO" or not dtype.itemsize:
        raise BadRequest(
            f"The NPY dtype {dtype!s:.100} has no tensor type. Send booleans, integers or floats "
            "of up to 64 bits, or define input_fn."
        )
    return header


def _unpickle(body: Body, allowed: bool) -> Any:
    if not allowed:
        raise BadRequest(
            "The NPY body holds pickled Python objects, and loading a pickle can run any code. "
            "The SageMaker SDK's NumpySerializer sends one for a dict, a list of dicts or a list "
            "that holds None. Send numbers, or use JSONSerializer. If you trust every caller, "
            "set SAGESERVE_ALLOW_PICKLE=true."
        )
    try:
        value = np.load(io.BytesIO(body), allow_pickle=True).tolist()
    except Exception as error:  # A pickle can raise anything.
        raise _invalid(f"its pickle cannot be loaded ({error!r:.200})") from None
    array = as_numbers(value)
    return value if array is None else array


def _invalid(reason: str) -> BadRequest:
    return BadRequest(f"The body is not an NPY file: {reason}. Send all that numpy.save writes.")
