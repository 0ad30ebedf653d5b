"""Models that were saved, traced or exported in training mode."""

import json
import types

import pytest
import torch
from support.models import write_files
from torch import nn

from sagemaker_pytorch_serving_container.default_pytorch_inference_handler import (
    DefaultPytorchInferenceHandler,
)
from sageserve.backends.pytorch.loader import load_model
from sageserve.backends.pytorch.training_mode import training_mode_warnings
from sageserve.errors import ModelError
from sageserve.testing import Endpoint

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::UserWarning",
    "ignore::torch.jit.TracerWarning",
)  # fmt: skip

CPU = torch.device("cpu")
ROWS = torch.arange(24.0).reshape(2, 3, 4)


class Recurrent(nn.Module):
    def __init__(self, layers, dropout):
        super().__init__()
        self.lstm = nn.LSTM(4, 4, layers, dropout=dropout)

    def forward(self, rows):
        return self.lstm(rows)[0]


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(4, 2, dropout=0.5)

    def forward(self, rows):
        return self.attention(rows, rows, rows, need_weights=False)[0]


DEPEND_ON_THE_MODE = {
    "dropout": (nn.Dropout, "dropout"),
    "channel dropout": (nn.Dropout1d, "dropout"),
    "lstm": (lambda: Recurrent(2, 0.5), "dropout"),
    "attention": (Attention, "dropout"),
    "batch norm": (lambda: nn.BatchNorm1d(3), "batch norm"),
    "instance norm": (lambda: nn.InstanceNorm1d(3, track_running_stats=True), "batch norm"),
}


def alike_in_both_modes():
    return nn.Sequential(
        nn.Linear(4, 4), nn.Dropout(0.0), nn.BatchNorm1d(3, track_running_stats=False),
        nn.InstanceNorm1d(3), nn.LayerNorm(4), Recurrent(2, 0.0),
    )  # fmt: skip


def save(model, form, folder):
    if form == "exported":
        torch.export.save(torch.export.export(model, (ROWS,)), folder / "model.pt2")
    else:
        made = torch.jit.script(model) if form == "scripted" else torch.jit.trace(model, ROWS)
        made.save(str(folder / "model.pt"))
    return str(folder)


@pytest.fixture(params=DEPEND_ON_THE_MODE)
def case(request):
    """A model in training mode, and the kind of layer that this affects."""
    layer, kind = DEPEND_ON_THE_MODE[request.param]
    return nn.Sequential(nn.Linear(4, 4), layer()), kind


def test_a_scripts_predict_fn_gets_the_default_loaders_model_in_eval_mode(tmp_path, case):
    model = case[0]
    save(model, "scripted", tmp_path)
    write_files(tmp_path, {"code/inference.py": "def predict_fn(data, model): return model(data)"})
    with Endpoint(tmp_path) as endpoint:
        reply = endpoint.invoke(json.dumps(ROWS.tolist()))
    torch.testing.assert_close(torch.tensor(reply.json()), model.eval()(ROWS))


def test_so_does_a_caller_of_the_toolkits_default_model_fn(tmp_path):
    folder = save(nn.Sequential(nn.Dropout()), "scripted", tmp_path)
    assert torch.equal(DefaultPytorchInferenceHandler().default_model_fn(folder)(ROWS), ROWS)


@pytest.mark.parametrize("form", ["traced", "exported"])
def test_a_training_mode_that_eval_cannot_undo_is_refused(tmp_path, case, form):
    model, kind = case
    with pytest.raises(ModelError, match=rf"with {kind} in training mode.*Call eval.*model_fn"):
        load_model(save(model, form, tmp_path), CPU)
    loaded = load_model(save(model.eval(), form, tmp_path), CPU)
    torch.testing.assert_close(loaded(ROWS), model(ROWS))


@pytest.mark.parametrize("form", ["scripted", "traced", "exported"])
def test_training_mode_is_no_fault_where_it_changes_nothing(tmp_path, form):
    model = nn.Sequential(alike_in_both_modes(), Recurrent(1, 0.5))
    loaded = load_model(save(model, form, tmp_path), CPU)
    torch.testing.assert_close(loaded(ROWS), model.eval()(ROWS))


FORMS = {
    "eager": lambda model: model,
    "scripted": torch.jit.script,
    "traced": lambda model: torch.jit.trace(model, ROWS).eval(),
    "traced in a module": lambda model: nn.Sequential(torch.jit.trace(model, ROWS)).eval(),
    "exported": lambda model: torch.export.export(model, (ROWS,)).module(),
}


@pytest.mark.parametrize("form", FORMS)
def test_live_layers_are_found_in_every_form(case, form):
    model, kind = case
    (warning,) = training_mode_warnings(FORMS[form](model))
    assert f" {kind} in training mode" in warning
    assert training_mode_warnings(FORMS[form](model.eval())) == []


@pytest.mark.parametrize("form", FORMS)
def test_nothing_is_said_where_the_mode_changes_nothing(form):
    assert training_mode_warnings(FORMS[form](alike_in_both_modes())) == []


def test_a_module_is_found_among_whatever_model_fn_returns():
    class Lazy:
        def __getattribute__(self, name):
            raise AssertionError("The search must not run a script's code.")

    others = [Lazy(), torch, dict.fromkeys(range(10**5)), None]
    others.append(others)
    assert training_mode_warnings(others) == []
    for holder in (lambda m: (m,), lambda m: {"a": [m]}, lambda m: types.SimpleNamespace(net=m)):
        assert len(training_mode_warnings((others, holder(nn.Dropout())))) == 1


def test_a_module_may_use_the_name_modules_for_its_own_list():
    model = nn.Sequential(nn.Dropout())
    model.modules = ["encoder"]
    (warning,) = training_mode_warnings(model)
    assert "dropout in training mode" in warning
