"""Short ways to drive the default hooks."""

import io

import numpy as np
import torch

from sageserve.backends.pytorch.backend import PyTorchBackend
from sageserve.config.settings import Settings

JSON = "application/json"
JSON_LINES = "application/jsonlines"
CSV = "text/csv"
NPY = "application/x-npy"
NPZ = "application/x-npz"


def bound(model, *, default_predict=True, gpu_id=None, **options):
    defaults = PyTorchBackend(Settings(**options), gpu_id)
    defaults.bind(model, default_predict=default_predict, default_loader=False)
    return defaults


def for_script(body, content_type, **options):
    """What a script's own predict_fn gets."""
    return bound(None, default_predict=False, **options).decode(body, content_type)


def for_model(body, content_type, **options):
    """What the default predict gives a float64 model, so that nothing is rounded."""
    return bound(torch.nn.Linear(1, 1).double(), **options).decode(body, content_type)


def run(model, body, content_type=JSON, **options):
    defaults = bound(model, **options)
    return defaults.predict(defaults.decode(body, content_type), model)


def encode(prediction, accept, **options):
    return PyTorchBackend(Settings(**options), None).encode(prediction, accept)[0]


def saved(save, *args, **kwargs):
    """The bytes that `save` writes to its first argument."""
    file = io.BytesIO()
    save(file, *args, **kwargs)
    return file.getvalue()


def npy(array):
    return saved(np.save, array)


def random_array(rng, dimensions):
    shape = [rng.randint(1, 4) for _ in range(dimensions)]
    return np.random.default_rng(rng.getrandbits(32)).normal(size=shape) * 10 ** rng.randint(-6, 9)
