"""The work of a request, for the servers that have no default handlers."""

import io
import os
from pathlib import Path

import numpy as np
import orjson
import torch


def load():
    folder = Path(os.environ["MODEL_DIR"])
    return Scripted(folder) if (folder / "model.pt").exists() else Embedder(folder)


def encode(prediction):
    return orjson.dumps(prediction.numpy(), option=orjson.OPT_SERIALIZE_NUMPY)


class Scripted:
    def __init__(self, folder):
        self.network = torch.jit.load(folder / "model.pt").eval()

    def from_json(self, rows):
        return torch.from_numpy(np.array(rows, dtype=np.float32))

    def from_bytes(self, body):
        if body.startswith(np.lib.format.MAGIC_PREFIX):
            return torch.from_numpy(np.load(io.BytesIO(body)))
        return self.from_json(orjson.loads(body))

    def predict(self, rows):
        with torch.inference_mode():
            return self.network(rows)

    def predict_batch(self, requests):
        return list(self.predict(torch.cat(requests)).split([len(rows) for rows in requests]))


class Embedder:
    def __init__(self, folder):
        import minilm  # Not above, so that only this model pays for importing transformers.

        self.script = minilm
        self.model = minilm.model_fn(folder)

    def from_json(self, request):
        return request["inputs"]

    def from_bytes(self, body):
        return self.from_json(orjson.loads(body))

    def predict_batch(self, requests):
        return self.script.batch_predict_fn(requests, self.model)
