"""Reads and writes NumPy's files. NPY is one array, and NPZ a zip of them or a sparse matrix."""

import io
import math
import sys
import zipfile
import zlib
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from sageserve.backends.codecs import values
from sageserve.backends.codecs.parsing import Body, no_warnings
from sageserve.backends.codecs.values import MAX_DIMENSIONS, Array
from sageserve.config.settings import Settings
from sageserve.errors import BadRequest, NotAcceptable

MAX_HEADER_BYTES = 4096
MAX_EXPANSION = 4  # How many times the request limit an NPZ body may take once unpacked.
MAX_ARRAYS = 1024
MAX_EMPTY_EXTENT = 2**16  # An array with no bytes still costs time for each of its empty rows.

_MAGIC = b"\x93NUMPY"
_WIDEST = {"f": np.float64, "i": np.int64, "u": np.int64, "c": np.complex128}
_TENSOR_TYPES = "?bBhHiIlLqQefdFD"
# The other compression methods inflate a whole block at once, whatever size the archive declares.
_BOUNDED_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, OverflowError, RuntimeError, ValueError)


def read_npy(body: Body, settings: Settings) -> Any:
    """Read a writable array in C order and in this machine's byte order."""
    if len(body) < 12 or not body.startswith(_MAGIC):
        raise _invalid("it does not start like one")
    length_end = 10 if body[6] == 1 else 12
    start = length_end + int.from_bytes(body[8:length_end], "little")
    if start > MAX_HEADER_BYTES:
        raise _invalid(f"its header is longer than {MAX_HEADER_BYTES} bytes")
    shape, fortran_order, dtype = _parse_header(bytes(body[:start]))
    if dtype.hasobject:
        return _unpickle(body, settings.allow_pickle)
    count = math.prod(shape)
    if count * dtype.itemsize > len(body) - start:
        raise _invalid(f"shape {shape} of {dtype} needs more than its {len(body) - start} bytes")
    array = np.ndarray(shape, dtype, body, start, order="F" if fortran_order else "C")
    # `astype` makes a copy, because hooks edit in place and a retried batch reads the body again.
    array = array.astype(dtype.newbyteorder("="), order="C")
    if dtype.kind == "U" and (array.reshape(-1).view(np.uint32) > sys.maxunicode).any():
        raise _invalid("its strings are not Unicode")
    return array


def to_npy(prediction: Any, *, widen: bool) -> bytes:
    """Write NPY. With `widen`, a bare tensor gets the 64-bit dtype that existing clients expect."""
    array = _to_array(prediction)
    if widen and isinstance(prediction, torch.Tensor) and array.dtype != np.uint64:
        array = array.astype(_WIDEST.get(array.dtype.kind, array.dtype), copy=False)
    file = io.BytesIO()
    np.save(file, np.asarray(array, order="C"))
    return file.getvalue()


def _to_array(prediction: Any) -> Array:
    """Convert a prediction to one rectangular array, or else to an array of objects."""
    prediction = values.without_tensors(prediction)
    try:
        return np.asarray(prediction)
    except ValueError:
        return np.fromiter(prediction, object)


@lru_cache(maxsize=64)  # A header costs more than the rest of a small request, and shapes repeat.
def _parse_header(head: bytes) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    """Return an NPY header's shape, whether it is in Fortran order, and its dtype."""
    file = io.BytesIO(head)
    try:
        with no_warnings:
            if np.lib.format.read_magic(file) == (1, 0):
                shape, fortran_order, dtype = np.lib.format.read_array_header_1_0(file)
            else:
                shape, fortran_order, dtype = np.lib.format.read_array_header_2_0(file)
    except Exception:  # The header is Python source, so nearly any error is possible.
        raise _invalid("its header cannot be read") from None
    if len(shape) > MAX_DIMENSIONS or any(type(size) is not int or size < 0 for size in shape):
        raise _invalid(f"its shape must be at most {MAX_DIMENSIONS} sizes, none negative")
    if 0 in shape and math.prod(filter(None, shape)) > MAX_EMPTY_EXTENT:
        raise _invalid(f"it is empty, yet claims the shape {shape!r:.100}")
    if dtype.char not in _TENSOR_TYPES + "USO" or not dtype.itemsize:
        raise BadRequest(
            f"The NPY dtype {dtype!s:.100} has no tensor type. Send booleans, integers or floats "
            "of up to 64 bits, or define input_fn."
        )
    return shape, fortran_order, dtype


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
    array = values.as_numbers(value)
    return value if array is None else array


def _invalid(reason: str) -> BadRequest:
    return BadRequest(f"The body is not an NPY file: {reason}. Send all that numpy.save writes.")


def read_npz(body: Body, settings: Settings) -> Any:
    """Read one array, a tuple of unnamed arrays, or a dict of named ones."""
    limit = MAX_EXPANSION * settings.max_request_size
    arrays = {name: read_npy(data, settings) for name, data in _unzip(body, limit).items()}
    if {"format", "shape", "data"} <= arrays.keys():
        return _densify(arrays, limit)
    positions = [f"arr_{index}" for index in range(len(arrays))]
    if arrays.keys() != set(positions):
        return arrays
    return arrays["arr_0"] if len(arrays) == 1 else tuple(arrays[name] for name in positions)


def to_npz(prediction: Any) -> bytes:
    fields = values.fields_of(prediction)
    if fields is None:
        parts = prediction if isinstance(prediction, tuple) else [prediction]
        fields = {f"arr_{index}": part for index, part in enumerate(parts)}
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name, value in fields.items():
            array = _to_array(value)
            if array.dtype.hasobject:
                raise NotAcceptable(
                    f"The prediction's {name!r} is not an array, so NPZ cannot hold it. "
                    "Accept application/json instead."
                )
            with archive.open(f"{name}.npy", "w") as member:
                np.save(member, array)
    return file.getvalue()


def _unzip(body: Body, limit: int) -> dict[str, bytes]:
    """Unpack the NPY files by their arrays' names, if they take at most `limit` bytes in all."""
    try:
        with zipfile.ZipFile(io.BytesIO(body)) as archive:
            members = archive.infolist()
            if not 0 < len(members) <= MAX_ARRAYS:
                raise ValueError(f"it must hold 1 to {MAX_ARRAYS} arrays")
            _check_size(sum(member.file_size for member in members), limit)
            if sum(member.compress_size for member in members) > len(body):
                raise ValueError("its members overlap or are cut short")
            files = {}
            for member in members:
                if member.compress_type not in _BOUNDED_METHODS:
                    raise ValueError("it is compressed with another method than deflate")
                with archive.open(member) as file:
                    files[member.filename.removesuffix(".npy")] = file.read(member.file_size)
            return files
    except _ZIP_ERRORS as error:
        raise BadRequest(
            f"The body is not an NPZ file: {error!s:.200}. Send all that numpy.savez or "
            "scipy.sparse.save_npz writes."
        ) from None


def _densify(arrays: dict[str, Any], limit: int) -> Array:
    """Build the dense form of a matrix that `scipy.sparse.save_npz` has written."""
    import scipy.sparse

    try:
        data, shape = arrays["data"], arrays["shape"]
        layout = arrays["format"].astype(str).item()
        if layout not in ("csr", "csc", "coo") or shape.shape != (2,) or shape.min() < 1:
            raise ValueError(f"it is {layout!r:.20}, of shape {shape.tolist()!r:.50}")
        _check_size(math.prod(shape.tolist()) * data.dtype.itemsize, limit)
        indexes = [arrays[name] for name in arrays.keys() - {"data", "format", "_is_array"}]
        if any(each.size and each.dtype.kind not in "iu" for each in indexes):
            raise ValueError("its indices must be whole numbers")
        build = getattr(scipy.sparse, f"{layout}_matrix")
        if layout == "coo":
            coords = arrays["coords"] if "coords" in arrays else (arrays["row"], arrays["col"])
            matrix = build((data, tuple(coords)), tuple(shape))
        else:
            matrix = build((data, arrays["indices"], arrays["indptr"]), tuple(shape))
            matrix.check_format(full_check=True)  # Unchecked, bad indices crash the worker.
            if (np.diff(matrix.indptr) < 0).any() or matrix.nnz != data.size:
                raise ValueError("its indices do not match its values")
        dense: Array = matrix.toarray(order="C")
    except (AttributeError, LookupError, OverflowError, TypeError, ValueError) as error:
        raise BadRequest(
            f"The sparse matrix cannot be read: {error!s:.200}. "
            "Save a CSR, CSC or COO matrix with scipy.sparse.save_npz."
        ) from None
    return dense


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise BadRequest(
            f"The NPZ body would unpack to {size} bytes, and the limit is {limit} ({MAX_EXPANSION} "
            "times the request limit). Send fewer rows, or raise TS_MAX_REQUEST_SIZE."
        )
