"""LitServe's async mode, for the model that waits."""

import asyncio
import os

import litserve
from fastapi import Response


class WaitingApi(litserve.LitAPI):
    def setup(self, device):
        import task  # Not above, so that only the workers import torch.

        self.task, self.encode = task.load(), task.encode

    async def decode_request(self, request):
        return self.task.from_json(request)

    async def predict(self, x):
        await asyncio.sleep(0.1)
        return self.task.predict(x)

    async def encode_response(self, output):
        return Response(self.encode(output), media_type="application/json")


if __name__ == "__main__":
    api = WaitingApi(api_path="/invocations", enable_async=True)
    server = litserve.LitServer(
        api, accelerator="cpu", workers_per_device=int(os.environ["WORKERS"]), fast_queue=True
    )
    server.run(
        host="127.0.0.1", port=os.environ["PORT"], log_level="warning", generate_client_file=False
    )
