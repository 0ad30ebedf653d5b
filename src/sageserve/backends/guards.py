"""Guards for `sagemaker_inference`, which loads callers' pickles and sends them tracebacks.

Importing its decoder also imports SciPy, which most models never need. So its modules are not
imported here, but patched when a user's code imports them.
"""

import contextlib
import io
import os
import sys
import zipfile
from collections.abc import Iterator
from typing import Any

from sageserve.backends.import_hooks import when_imported
from sageserve.config.settings import Settings, variables
from sageserve.errors import text_of

_ALLOW_PICKLE = variables()["allow_pickle"]
_MAX_HEADER_BYTES = 2**14  # NumPy refuses a longer header by itself.
_PICKLE_IN_NPY = (
    "The body holds pickled Python objects or is not an NPY file, and loading a pickle can run any "
    "code. Send arrays of numbers as numpy.save writes them, or use JSONSerializer. If you trust "
    f"every caller, set {_ALLOW_PICKLE.name}=true."
)
_PICKLE_IN_NPZ = (
    "The body holds pickled Python objects or is not an NPZ file. Send a sparse matrix of numbers "
    "as scipy.sparse.save_npz writes it."
)


def install() -> None:
    """Guard both modules in this process and its forks, whether they are imported now or later."""
    when_imported("sagemaker_inference.decoder", _guard_decoder)
    when_imported("sagemaker_inference.transformer", _guard_transformer)


# The decoder passes NPY bodies to `numpy.load` with `allow_pickle=True`, so any caller could run
# code in the worker.


def _guard_decoder(decoder: Any) -> None:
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
        text = os.environ.get(_ALLOW_PICKLE.name, "").strip() or "false"
        if _ALLOW_PICKLE.validator.parse(text, _ALLOW_PICKLE.name):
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
    """Make an error that gives a 400 under our worker, a `Transformer` and TorchServe's worker.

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


# Handler services are built on `Transformer`. It catches every exception and answers with its text
# and traceback, so the error never reaches our own handling.


def _guard_transformer(transformer: Any) -> None:
    transformer.Transformer.handle_error = staticmethod(_handle_error)


def _original(given: Any) -> Any:
    """Return the exception that is being handled, if `given` only wraps its text in a 500."""
    handled = sys.exc_info()[1]
    if handled is not None and given.status_code == 500:
        # The wrapper puts "Invalid Request" in the place of an empty text.
        return handled if given.message == (text_of(handled) or "Invalid Request") else given
    return given


def _handle_error(context: Any, inference_exception: Exception, trace: str) -> list[str]:
    """Log a failure in full, and return the body that its caller may see."""
    # These imports are late, so that none comes ahead of a model's own `sagemaker_inference`.
    from sageserve.backends.failures import log_failure
    from sageserve.backends.request import ErrorPolicy, Headers, Request

    request = context.request_processor[0]
    if not isinstance(request, Request):  # TorchServe's own worker has called the service.
        headers = Headers(request.get_request_properties())
        policy = ErrorPolicy(Settings.read(os.environ).error_details)
        request = Request(context.request_ids[0], headers, b"", None, None, policy)
    status, message = log_failure(request, _original(inference_exception))
    context.set_response_status(status, " ".join(message.split()))
    return [f"{message}\n{trace}" if request.error_policy.shows_details else message]
