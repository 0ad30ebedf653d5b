"""Short ways to drive the default hooks."""

import io
from pathlib import Path

import numpy as np
import torch

from sageserve.backends import loader
from sageserve.backends.executor import Executor
from sageserve.backends.interface import ModelSetup
from sageserve.backends.pytorch.backend import PyTorchBackend
from sageserve.backends.request import Headers, Request
from sageserve.config.settings import Settings
from sageserve.protocol.spec import ModelSpec

JSON = "application/json"
JSON_LINES = "application/jsonlines"
CSV = "text/csv"
NPY = "application/x-npy"
NPZ = "application/x-npz"


def backend_for(folder, kind=PyTorchBackend, hooks=(), **settings):
    """The backend of a folder, loaded by its default model_fn."""
    setup = ModelSetup(Path(folder), Settings(**settings), hooks=hooks)
    return kind(setup, kind.load_model(setup))


def bound(model, *, default_predict=True, gpu_id=None, **settings):
    """The backend of a model that a script's model_fn has returned."""
    hooks = ["model_fn"] if default_predict else ["model_fn", "predict_fn"]
    return PyTorchBackend(ModelSetup(Path(), Settings(**settings), gpu_id, hooks=hooks), model)


def executor_for(script=None, folder="/", batch_size=1, **settings):
    """An executor of the backend that a worker would load, and the load's warnings."""
    spec = ModelSpec("m", str(folder), str(folder), Settings(**settings), batch_size)
    context = loader.make_context(spec, script, None, None)
    loaded = loader.load_backend(spec, script, context, lambda warnings: None)
    return Executor(loaded.backend), loaded.warnings


def request(body, content_type=JSON, accept=None):
    return Request("id", Headers(), body, content_type, accept)


def for_script(body, content_type, **options):
    """What a script's own predict_fn gets."""
    return bound(None, default_predict=False, **options).read(body, content_type)


def for_model(body, content_type, **options):
    """What the default predict gives a float64 model, so that nothing is rounded."""
    return bound(torch.nn.Linear(1, 1).double(), **options).read(body, content_type)


def run(model, body, content_type=JSON, **options):
    backend = bound(model, **options)
    return backend.call_model(backend.read(body, content_type))


def encode(prediction, accept, **options):
    return bound(None, **options).write(prediction, accept)[0]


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
