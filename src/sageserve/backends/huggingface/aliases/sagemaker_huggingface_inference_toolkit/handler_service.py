"""The default hooks as the methods of one class, for a script to call or a handler to extend."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sageserve.backends.huggingface.backend import HuggingFaceBackend
from sageserve.backends.interface import Failure, ModelSetup
from sageserve.config.settings import Settings
from sageserve.errors import BadRequest, ModelError
from sageserve.models.source import defined_hooks

from . import content_types, decoder_encoder
from .transformers_utils import get_pipeline


class HuggingFaceHandlerService:
    """Loads a pipeline and answers requests, with the checks of the default hooks."""

    def __init__(self) -> None:
        self.context: Any = None
        self.model_dir: str | None = None
        self.model: Any = None
        self.device = -1
        self.initialized = False
        self._backend: HuggingFaceBackend | None = None

    def initialize(self, context: Any) -> None:
        """Load the model, when this class or a subclass is the model's handler."""
        self.context = context
        self.model_dir = folder = context.system_properties["model_dir"]
        script = Path(folder, "code", os.environ.get("SAGEMAKER_PROGRAM") or "inference")
        if hooks := defined_hooks(script.with_suffix(".py")):
            raise ModelError(
                f"The script defines {hooks[0]}, which HuggingFaceHandlerService would not call "
                "here. Serve the script without that handler, or override the class's methods."
            )
        self.device = self.get_device()
        self.model = self.load(folder)
        self.initialized = True

    def get_device(self) -> int:
        gpu = self.context.system_properties.get("gpu_id") if self.context else None
        return -1 if gpu is None else int(gpu)

    def load(self, model_dir: str, context: Any = None) -> Any:
        context = context or getattr(self, "context", None)
        settings = Settings.read(os.environ).for_model(getattr(context, "model_yaml_config", {}))
        return get_pipeline(settings.hf_task, self.device, model_dir)

    def preprocess(self, input_data: Any, content_type: str, context: Any = None) -> Any:
        return decoder_encoder.decode(input_data, content_type)

    def predict(self, data: Any, model: Any, context: Any = None) -> Any:
        backend = getattr(self, "_backend", None)  # A subclass need not call our constructor.
        if backend is None or backend.model is not model:
            settings = Settings.read(os.environ).for_model({})
            setup = ModelSetup(Path(), settings, hooks=("model_fn",))
            backend = self._backend = HuggingFaceBackend(setup, model)
        (prediction,) = backend.predict([data])
        if isinstance(prediction, Failure):
            raise prediction.error
        return prediction

    def postprocess(self, prediction: Any, accept: str, context: Any = None) -> Any:
        if isinstance(prediction, Iterator):
            raise BadRequest('This model\'s handler cannot stream. Leave out "stream".')
        return decoder_encoder.encode(prediction, accept)

    def transform_fn(
        self, model: Any, input_data: Any, content_type: str, accept: str, context: Any = None
    ) -> Any:
        data = self.preprocess(input_data, content_type)
        return self.postprocess(self.predict(data, model), accept)

    def handle(self, data: list[Any], context: Any) -> list[Any]:
        """Answer each request of a batch in turn."""
        if not self.initialized:
            self.initialize(context)
        replies = []
        for index, request in enumerate(data):
            sent = context.get_all_request_header(index)
            headers = {name.lower(): value for name, value in sent.items()}
            content_type, body = headers.get("content-type", content_types.JSON), request["body"]
            accept = headers.get("accept")
            if not accept or accept == content_types.ANY:
                accept = content_types.JSON
            if not isinstance(body, bytes | bytearray | str):  # TorchServe has parsed the JSON.
                body = decoder_encoder.encode_json(body)
            if content_type in content_types.UTF8_TYPES and not isinstance(body, str):
                body = body.decode()
            replies.append(self.transform_fn(self.model, body, content_type, accept))
            context.set_response_content_type(index, accept)
        return replies
