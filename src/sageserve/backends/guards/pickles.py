"""Keep `sagemaker_inference.decoder` from loading the pickles that callers send.

That module passes NPY bodies to `numpy.load` with `allow_pickle=True`, so any caller could run code
in the worker. Importing it also imports SciPy, which most models never need. So the module is not
imported here, but patched when the user's code imports it.
"""

import contextlib
import io
import os
import zipfile
from collections.abc import Iterator
from typing import Any

from sageserve.backends.guards.import_hooks import when_imported
from sageserve.config.validators import FLAG

_VARIABLE = "SAGESERVE_ALLOW_PICKLE"
_MAX_HEADER_BYTES = 2**14  # NumPy refuses a longer header by itself.
_PICKLE_IN_NPY = (
    "The body holds pickled Python objects or is not an NPY file, and loading a pickle can run any "
    "code. Send arrays of numbers as numpy.save writes them, or use JSONSerializer. If you trust "
    f"every caller, set {_VARIABLE}=true."
)
_PICKLE_IN_NPZ = (
    "The body holds pickled Python objects or is not an NPZ file. Send a sparse matrix of numbers "
    "as scipy.sparse.save_npz writes it."
)


def install() -> None:
    """Guard the decoder in this process and its forks, whether it is imported already or later."""
    when_imported("sagemaker_inference.decoder", _patch)


def _patch(decoder: Any) -> None:
    """Replace globals of the module, so that functions already imported from it are guarded too."""
    if hasattr(decoder, "np"):
        decoder.np = _GuardedNumpy(decoder.np)
    # SciPy never loads a pickle, but its refusal would reach the caller as a 500.
    readers = getattr(decoder, "_decoder_map", {})
    if read_sparse := readers.get("application/x-npz"):
        readers["application/x-npz"] = _refusing_pickles(_PICKLE_IN_NPZ)(read_sparse)


class _GuardedNumpy:
    """NumPy, except that `load` takes pickles only where the endpoint allows them."""

    def __init__(self, numpy: Any) -> None:
        self._numpy = numpy

    def __getattr__(self, name: str) -> Any:
        return getattr(self._numpy, name)

    def load(self, file: Any, **options: Any) -> Any:
        # The variable is read each time, since a test's process may hold several endpoints.
        if FLAG.parse(os.environ.get(_VARIABLE, "").strip() or "false", _VARIABLE):
            return self._numpy.load(file, **options)
        with _refusing_pickles(_PICKLE_IN_NPY):
            loaded = self._numpy.load(file, **options | {"allow_pickle": False})
        # NumPy opens an NPZ file here too. It would refuse a member only when the script reads it.
        if (archive := getattr(loaded, "zip", None)) and self._holds_objects(archive):
            raise _refusal(_PICKLE_IN_NPY)
        return loaded

    def _holds_objects(self, archive: zipfile.ZipFile) -> bool:
        npy = self._numpy.lib.format
        for member in archive.infolist():
            # A member that is not in the NPY format is only ever read as bytes.
            with archive.open(member) as file, contextlib.suppress(ValueError):
                head = io.BytesIO(file.read(_MAX_HEADER_BYTES))
                is_version_1 = npy.read_magic(head) == (1, 0)
                read = npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0
                _, _, dtype = read(head)
                if dtype.hasobject:
                    return True
        return False


@contextlib.contextmanager
def _refusing_pickles(message: str) -> Iterator[None]:
    """Turn NumPy's refusal of a pickle, which is a plain ValueError, into a 400."""
    try:
        yield
    except ValueError as error:
        if "allow_pickle" in str(error):
            raise _refusal(message) from None
        raise


def _refusal(message: str) -> Exception:
    """An error that gives a 400 under our worker, a `Transformer` and TorchServe's own worker.

    The last two each know only their own type. The types are imported late, so that a model's own
    copy of `sagemaker_inference` is the one that counts.
    """
    from sagemaker_inference.errors import BaseInferenceToolkitError
    from ts.utils.util import PredictionException

    class PickleRefused(BaseInferenceToolkitError, PredictionException):  # type: ignore[misc]
        status_code = error_code = 400
        phrase = "Bad Request"

        def __init__(self) -> None:
            Exception.__init__(self, message)  # The two parents take different arguments.
            self.message = message

    return PickleRefused()
