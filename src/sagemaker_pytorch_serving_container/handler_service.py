"""A base class for custom handler services."""

from sagemaker_inference.default_handler_service import DefaultHandlerService
from sagemaker_inference.transformer import Transformer

from sagemaker_pytorch_serving_container.default_pytorch_inference_handler import (
    DefaultPytorchInferenceHandler,
)


class HandlerService(DefaultHandlerService):  # type: ignore[misc]
    """Runs the inference script's hooks through a `Transformer`, with sageserve's defaults."""

    def __init__(self) -> None:
        super().__init__(transformer=Transformer(DefaultPytorchInferenceHandler()))
