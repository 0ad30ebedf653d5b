"""A backend with a /v1 route and default batches. A request's body says what it is to do."""

import json
import os
import time
from pathlib import Path

from sageserve.backends.interface import Failure, ModelBackend
from sageserve.backends.loader import BACKENDS
from sageserve.errors import BadRequest
from sageserve.protocol import frames
from sageserve.protocol.messages import Capabilities

BATCH_TOKENS = 1000


class SearchBackend(ModelBackend):
    @staticmethod
    def recognizes(setup):
        return (setup.model_dir / "search.txt").is_file()

    @staticmethod
    def load_model(setup):
        if gate := (setup.model_dir / "search.txt").read_text():
            _wait_for(gate)
        return setup.public_name

    def __init__(self, setup, model):
        super().__init__(setup, model)
        self.capabilities = Capabilities(
            batch_mode="list",
            fuses_batches=True,
            batch_tokens=BATCH_TOKENS if setup.may_batch_by_default else 0,
            routes=(frames.INVOCATIONS, frames.EMBEDDINGS),
        )

    def decode(self, request):
        return json.loads(request.body)

    def predict(self, inputs):
        return [self._obey(order, len(inputs)) for order in inputs]

    def encode(self, request, prediction):
        reply = {"route": request.route, "model": self.model, "batch": prediction}
        return request.reply(json.dumps(reply).encode(), "application/json")

    def _obey(self, order, batch_size):
        if "crash" in order:
            os._exit(1)
        if "wait" in order:
            Path(order["wait"] + ".begun").touch()
            _wait_for(order["wait"])
        if "log" in order:
            with open(order["log"], "a") as file:
                print(batch_size, file=file)
        return Failure(BadRequest(order["refuse"])) if "refuse" in order else batch_size


def _wait_for(path):
    deadline = time.monotonic() + 60
    while not os.path.exists(path) and time.monotonic() < deadline:
        time.sleep(0.005)


BACKENDS.insert(0, SearchBackend)
