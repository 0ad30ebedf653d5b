"""A running multi-model endpoint, and the time that its loads take."""

import json
import time
from functools import partial

from benchmarks import contenders
from benchmarks.client import Caller, call
from benchmarks.plan import JSON, NPY
from benchmarks.server import Server


class MultiModelServer(Server):
    """Serves the models in `folder`/models."""

    def __init__(self, contender, folder, settings=None):
        command, usual = contenders.multi_model(contender, folder)
        super().__init__(contender, command, usual | (settings or {}))
        self._models = folder / "models"

    def wait_for_ping(self):
        return self.wait_for(partial(call, "GET", "/ping"))

    def caller(self, name):
        content_type = NPY if name.startswith("resnet") else JSON
        return Caller(self._models / name, content_type, f"/models/{name}/invoke")

    def load(self, name):
        """Load a model, and return the seconds until its first right answer."""
        caller, url, began = self.caller(name), self._models / name / "model", time.perf_counter()
        call("POST", "/models", json.dumps({"model_name": name, "url": str(url)}))
        caller.ask()
        return time.perf_counter() - began
