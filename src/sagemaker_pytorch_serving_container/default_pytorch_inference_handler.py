"""sageserve's default hooks, in the shape that sagemaker_inference's `Transformer` takes."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

from sagemaker_inference import content_types
from sagemaker_inference.default_inference_handler import DefaultInferenceHandler
from sagemaker_inference.errors import GenericInferenceToolkitError

from sageserve.backends.pytorch.backend import PyTorchBackend
from sageserve.config.settings import Settings
from sageserve.errors import ModelError, SageserveError

DEFAULT_MODEL_FILENAME = "model.pt"
INFERENCE_ACCELERATOR_PRESENT_ENV = "SAGEMAKER_INFERENCE_ACCELERATOR_PRESENT"
ModelLoadError = ModelError


class DefaultPytorchInferenceHandler(DefaultInferenceHandler):  # type: ignore[misc]
    """Any hook may be overridden, so none relies on another having run, nor on `__init__`."""

    VALID_CONTENT_TYPES = (content_types.JSON, content_types.NPY)
    __bound: tuple[Any, PyTorchBackend] | None = (
        None  # The model last seen, and the hooks fitted to it.
    )

    def default_model_fn(self, model_dir: str, context: Any = None) -> Any:
        return self.__unbound(context).load(model_dir)

    def default_input_fn(self, input_data: Any, content_type: str, context: Any = None) -> Any:
        with _keeping_status():
            return self.__unbound(context).decode(input_data, content_type)

    def default_predict_fn(self, data: Any, model: Any, context: Any = None) -> Any:
        if self.__bound is None or self.__bound[0] is not model:
            defaults = PyTorchBackend(_options(), _gpu_id(context))
            defaults.bind(model, default_predict=True, default_loader=False)
            self.__bound = model, defaults
        with _keeping_status():
            return self.__bound[1].predict(data, model)

    def default_output_fn(self, prediction: Any, accept: str, context: Any = None) -> str | bytes:
        with _keeping_status():
            body, content_type = self.__unbound(context).encode(prediction, accept)
        return body.decode() if content_type == content_types.JSON else body

    def __unbound(self, context: Any) -> PyTorchBackend:
        """The hooks that need no model. They decode as they would for a script's own predict_fn.

        Each instance keeps its own, since a test's process may hold endpoints of other settings.
        """
        by_gpu: dict[int | None, PyTorchBackend] = self.__dict__.setdefault("_unbound_by_gpu", {})
        if (gpu_id := _gpu_id(context)) not in by_gpu:
            defaults = PyTorchBackend(_options(), gpu_id)
            defaults.bind(None, default_predict=False, default_loader=True)
            by_gpu[gpu_id] = defaults
        return by_gpu[gpu_id]


def _options() -> Settings:
    return Settings.read(os.environ).for_model({})


def _gpu_id(context: Any) -> int | None:
    return context.system_properties.get("gpu_id") if context else None


@contextlib.contextmanager
def _keeping_status() -> Iterator[None]:
    """`Transformer` answers 500 for every error but its own kind."""
    try:
        yield
    except SageserveError as error:
        raise GenericInferenceToolkitError(error.status, str(error)) from None
