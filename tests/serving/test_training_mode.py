"""What the log and the load say of a model in training mode."""

import io
import warnings

import pytest
import torch

pytestmark = pytest.mark.only_on("direct")

DROPOUT = """
    import torch
    def model_fn(model_dir): return {"net": torch.nn.Dropout(1.0)}, "labels"
    def predict_fn(data, model): return model[0]["net"](data)
"""


def saved(make):
    file = io.BytesIO()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch calls TorchScript deprecated.
        torch.jit.save(make(torch.nn.Dropout(1.0)), file)
    return {"model.pt": file.getvalue()}


def test_only_a_model_that_a_script_loads_keeps_its_mode_and_gets_a_warning(endpoint):
    script = "def predict_fn(data, model): return model(data)"
    before = endpoint.server.log.count("has dropout in training mode")
    assert endpoint.script(script, saved(torch.jit.script)).invoke([1]).json() == [1]
    script = "import torch\ndef model_fn(model_dir): return torch.nn.Dropout(1.0)"
    assert endpoint.script(script).invoke([1]).json() == [1]  # The default predict calls eval().
    assert endpoint.script(DROPOUT).invoke([1]).json() == [0]
    assert endpoint.server.logged("has dropout in training mode")
    assert endpoint.server.log.count("has dropout in training mode") == before + 1


def test_a_model_that_was_traced_in_training_mode_fails_to_load(endpoint):
    refusal = endpoint.refusal(None, saved(lambda model: torch.jit.trace(model, torch.ones(1))))
    assert "traced or exported with dropout in training mode" in refusal.message
