"""Has the habits of the Deep Learning Container's entrypoint that matter to a server."""

import contextlib
import os
import signal
import time

import torch  # noqa: F401

from sagemaker_pytorch_serving_container import serving


def reap_every_child(*_):
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


signal.signal(signal.SIGCHLD, reap_every_child)
serving.main()
time.sleep(3600)
