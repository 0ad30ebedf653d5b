"""sageserve's default hooks, in the shape that sagemaker_inference's `Transformer` takes."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sagemaker_inference import content_types
from sagemaker_inference.default_inference_handler import DefaultInferenceHandler
from sagemaker_inference.errors import GenericInferenceToolkitError

from sageserve.backends.interface import ModelSetup
from sageserve.backends.pytorch.backend import PyTorchBackend
from sageserve.config.settings import Settings
from sageserve.errors import ModelError, SageserveError

DEFAULT_MODEL_FILENAME = "model.pt"
INFERENCE_ACCELERATOR_PRESENT_ENV = "SAGEMAKER_INFERENCE_ACCELERATOR_PRESENT"
ModelLoadError = ModelError


class DefaultPytorchInferenceHandler(DefaultInferenceHandler):  # type: ignore[misc]
    """The default hooks. Any may be overridden, so none relies on another, nor on `__init__`."""

    VALID_CONTENT_TYPES = (content_types.JSON, content_types.NPY)
    __predictor: PyTorchBackend | None = None  # The backend for the model that was last seen.

    def default_model_fn(self, model_dir: str, context: Any = None) -> Any:
        return PyTorchBackend.load_model(_setup(context, model_dir=model_dir))

    def default_input_fn(self, input_data: Any, content_type: str, context: Any = None) -> Any:
        with _keeping_status():
            return self.__codecs(context).read(input_data, content_type)

    def default_predict_fn(self, data: Any, model: Any, context: Any = None) -> Any:
        if self.__predictor is None or self.__predictor.model is not model:
            self.__predictor = PyTorchBackend(_setup(context, "model_fn"), model)
        with _keeping_status():
            return self.__predictor.call_model(data)

    def default_output_fn(self, prediction: Any, accept: str, context: Any = None) -> str | bytes:
        with _keeping_status():
            body, content_type = self.__codecs(context).write(prediction, accept)
        return body.decode() if content_type == content_types.JSON else body

    def __codecs(self, context: Any) -> PyTorchBackend:
        """Return a backend with no model, which decodes as it would for a script's predict_fn.

        Each instance keeps its own, since a test's process may hold endpoints of other settings.
        """
        by_gpu: dict[int | None, PyTorchBackend] = self.__dict__.setdefault("_codecs_by_gpu", {})
        if (gpu_id := _gpu_id(context)) not in by_gpu:
            by_gpu[gpu_id] = PyTorchBackend(_setup(context, "predict_fn"), None)
        return by_gpu[gpu_id]


def _setup(context: Any, *hooks: str, model_dir: str = "") -> ModelSetup:
    """Describe a model whose script defines these hooks."""
    settings = Settings.read(os.environ).for_model({})
    return ModelSetup(Path(model_dir), settings, _gpu_id(context), hooks=hooks)


def _gpu_id(context: Any) -> int | None:
    return context.system_properties.get("gpu_id") if context else None


@contextlib.contextmanager
def _keeping_status() -> Iterator[None]:
    """Turn our errors into `Transformer`'s own kind, since it answers 500 for any other."""
    try:
        yield
    except SageserveError as error:
        raise GenericInferenceToolkitError(error.status, str(error)) from None
