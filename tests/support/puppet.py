"""An inference script that does what it is told, so that many tests can share a server.

A request is JSON: `{"run": "<Python>"}` runs that code in the worker, and whatever it leaves in
`reply` is returned. The variable PUPPET_LOAD holds code to run while the model loads.
"""

import json
import os
import sys
import time
from pathlib import Path

import torch


def wait_for(file):
    while not os.path.exists(file):
        time.sleep(0.01)


def _run(code, **names):
    scope = {**globals(), "os": os, "sys": sys, "torch": torch, "Path": Path, **names}
    exec(code, scope)
    return scope.get("reply")


def model_fn(model_dir, context):
    return _run(os.environ.get("PUPPET_LOAD", ""), model_dir=model_dir, context=context)


def transform_fn(model, body, content_type, accept, context):
    if content_type != "application/json":
        return body, content_type
    order = json.loads(body)
    return _run(order.get("run", "reply = order"), order=order, model=model, context=context)
