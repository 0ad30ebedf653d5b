"""Noticing other toolkits, which pip lets overwrite our files without a word."""

import contextlib
import os
import re
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path


def warnings() -> Iterator[str]:
    for folder in sys.path:  # Listing folders spares the import of `importlib.metadata`.
        with contextlib.suppress(OSError):
            if any(name.startswith("sagemaker_pytorch_inference-") for name in os.listdir(folder)):
                yield (
                    f"sagemaker-pytorch-inference is installed in {folder}. It owns some of the "
                    "same files as sageserve, so a change to either breaks the other. Run "
                    "`pip uninstall -y sagemaker-pytorch-inference sagemaker-inference sageserve`, "
                    "then `pip install PATH`, where PATH is sageserve's wheel or checkout."
                )
                return
    command = Path(sysconfig.get_path("scripts"), "serve")
    with contextlib.suppress(OSError):
        text = command.read_text(errors="replace")
        runs = re.search(r"^from (\w+)[\w.]* import ", text, re.MULTILINE)
        if runs and not re.search("sageserve|sagemaker_pytorch_serving_container", text):
            yield (
                f"{command} has been overwritten, and starts {runs[1]} in place of sageserve. "
                "Start the container with `python -m sageserve`, or install sageserve last."
            )
