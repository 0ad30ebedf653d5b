"""The incumbent's own `serve`, changed only so that it can run beside other servers."""

import os
import signal
from types import SimpleNamespace

from sagemaker_pytorch_serving_container import serving, torchserve

torchserve.TS_CONFIG_FILE = os.path.abspath("sagemaker-ts.properties")
# It looks for its JVM among all processes, and gives up if there are two.
torchserve._retrieve_ts_server_process = lambda: SimpleNamespace(wait=signal.pause)
serving.main()
