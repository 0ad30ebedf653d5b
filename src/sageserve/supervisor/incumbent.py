"""Noticing sagemaker-pytorch-inference, which pip lets share files with us without a word."""

import contextlib
import os
import sys


def conflict() -> str | None:
    """A warning, if it is installed. Listing folders spares the import of `importlib.metadata`."""
    for folder in sys.path:
        with contextlib.suppress(OSError):
            if any(name.startswith("sagemaker_pytorch_inference-") for name in os.listdir(folder)):
                return (
                    f"sagemaker-pytorch-inference is installed in {folder}. It owns some of the "
                    "same files as sageserve, so a change to either breaks the other. Run "
                    "`pip uninstall -y sagemaker-pytorch-inference sagemaker-inference sageserve`, "
                    "then `pip install PATH`, where PATH is sageserve's wheel or checkout."
                )
    return None
