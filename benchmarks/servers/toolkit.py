"""AWS's Hugging Face toolkit, changed only so that two can run beside each other."""

import os
import signal
from types import SimpleNamespace

from sagemaker_huggingface_inference_toolkit import mms_model_server, serving
from sagemaker_inference import model_server

config = os.path.abspath("sagemaker-mms.properties")
model_server.MMS_CONFIG_FILE = mms_model_server.MMS_CONFIG_FILE = config
# It looks for its JVM among all processes, and gives up if there are two.
mms_model_server._retry_retrieve_mms_server_process = lambda _: SimpleNamespace(wait=signal.pause)
mms_model_server._add_sigchild_handler = lambda: None
serving.main()
