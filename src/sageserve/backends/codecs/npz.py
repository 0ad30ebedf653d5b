"""NPZ: a zip file of NPY arrays, or one sparse matrix as SciPy saves it."""

import io
import math
import zipfile
import zlib
from typing import Any

import numpy as np

from sageserve.backends.codecs.npy import read_npy, to_array
from sageserve.backends.codecs.text import Body
from sageserve.backends.codecs.values import Array, fields_of
from sageserve.errors import BadRequest, NotAcceptable

EXPANSION = 4  # How many times the request limit a body may take once unpacked.
MAX_ARRAYS = 1024

# The other methods inflate a whole block at once, whatever size the archive declares.
_BOUNDED_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, OverflowError, RuntimeError, ValueError)


def read_npz(body: Body, *, max_request_size: int, allow_pickle: bool) -> Any:
    """One array, a tuple of unnamed arrays, or a dict of named ones."""
    limit = EXPANSION * max_request_size
    files = _unzip(body, limit)
    arrays = {name: read_npy(data, allow_pickle=allow_pickle) for name, data in files.items()}
    if {"format", "shape", "data"} <= arrays.keys():
        return _densify(arrays, limit)
    positions = [f"arr_{index}" for index in range(len(arrays))]
    if arrays.keys() != set(positions):
        return arrays
    return arrays["arr_0"] if len(arrays) == 1 else tuple(arrays[name] for name in positions)


def to_npz(prediction: Any) -> bytes:
    fields = fields_of(prediction)
    if fields is None:
        parts = prediction if isinstance(prediction, tuple) else [prediction]
        fields = {f"arr_{index}": part for index, part in enumerate(parts)}
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name, value in fields.items():
            array = to_array(value)
            if array.dtype.hasobject:
                raise NotAcceptable(
                    f"The prediction's {name!r} is not an array, so NPZ cannot hold it. "
                    "Accept application/json instead."
                )
            with archive.open(f"{name}.npy", "w") as member:
                np.save(member, array)
    return file.getvalue()


def _unzip(body: Body, limit: int) -> dict[str, bytes]:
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
            places = arrays["coords"] if "coords" in arrays else (arrays["row"], arrays["col"])
            matrix = build((data, tuple(places)), tuple(shape))
        else:
            matrix = build((data, arrays["indices"], arrays["indptr"]), tuple(shape))
            matrix.check_format(full_check=True)  # SciPy trusts them, and would crash the worker.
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
            f"The NPZ body would unpack to {size} bytes, and the limit is {limit} ({EXPANSION} "
            "times the request limit). Send fewer rows, or raise TS_MAX_REQUEST_SIZE."
        )
