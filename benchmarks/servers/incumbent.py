"""The incumbent's own `serve`, but with its generated file here instead of in /etc."""

import os

from sagemaker_pytorch_serving_container import serving, torchserve

torchserve.TS_CONFIG_FILE = os.path.abspath("sagemaker-ts.properties")
serving.main()
