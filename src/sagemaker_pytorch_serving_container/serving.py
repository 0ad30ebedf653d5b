"""The function that the Deep Learning Container's entrypoint calls."""

from typing import NoReturn

from sagemaker_pytorch_serving_container import torchserve

HANDLER_SERVICE = torchserve.DEFAULT_HANDLER_SERVICE


def main() -> NoReturn:
    """Replace this process with the `serve` command."""
    torchserve.start_torchserve(handler_service=HANDLER_SERVICE)
