"""LitServe, with the ZeroMQ queue that it advises above 100 requests a second."""

import os
from typing import Annotated

import litserve
from fastapi import Body, Response

BATCH_SIZE = int(os.environ["BATCH_SIZE"])


class JsonApi(litserve.LitAPI):
    def setup(self, device):
        import task  # Not above, so that only the workers import torch.

        self.task, self.encode = task.load(), task.encode

    def decode_request(self, request):
        return self.task.from_json(request)

    def batch(self, inputs):
        return inputs

    def predict(self, x):
        return self.task.predict_batch(x) if BATCH_SIZE > 1 else self.task.predict(x)

    def unbatch(self, output):
        return output

    def encode_response(self, output):
        # A ready response skips FastAPI's slow walk over every number.
        return Response(self.encode(output), media_type="application/json")


class BinaryApi(JsonApi):
    def decode_request(self, request: Annotated[bytes, Body()]):
        return self.task.from_bytes(request)


if __name__ == "__main__":
    api = (JsonApi if os.environ["CONTENT_TYPE"] == "application/json" else BinaryApi)(
        api_path="/invocations",
        max_batch_size=BATCH_SIZE,
        batch_timeout=int(os.environ["BATCH_DELAY_MS"]) / 1000 if BATCH_SIZE > 1 else 0,
    )
    server = litserve.LitServer(
        api, accelerator="cpu", workers_per_device=int(os.environ["WORKERS"]), fast_queue=True
    )
    server.run(
        host="127.0.0.1", port=os.environ["PORT"], log_level="warning", generate_client_file=False
    )
