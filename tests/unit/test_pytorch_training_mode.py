"""Models that were saved, traced or exported in training mode."""

import functools
import json
import types

import pytest
import torch
from support.models import write_files
from torch import nn
from torch.nn import functional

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


class DropPath(nn.Module):
    """Stochastic depth, as timm and torchvision write it."""

    def __init__(self):
        super().__init__()
        self.drop_prob = 0.5

    def forward(self, rows):
        if self.drop_prob == 0.0 or not self.training:
            return rows
        return rows * rows.new_empty([rows.size(0), 1, 1]).bernoulli_(1 - self.drop_prob)


DEPEND_ON_THE_MODE = {
    "stochastic depth": (DropPath, "dropout"),
    "rrelu": (nn.RReLU, "RReLU"),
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


class ForgetsTheMode(nn.Module):
    def __init__(self, place, rate=0.5):
        super().__init__()
        self.place, self.rate = place, rate

    def forward(self, rows):
        if self.place == 0:
            rows = functional.dropout(rows, 0.5)
        if self.place == 1 and self.rate > 0:
            rows = functional.dropout(rows, self.rate)
        if self.place == 2:
            for _ in range(rows.size(0)):
                rows = functional.dropout1d(rows, self.rate, inplace=True)
        if self.place == 3:
            rows = functional.scaled_dot_product_attention(rows, rows, rows, dropout_p=self.rate)
        return rows


@pytest.mark.parametrize("place", range(4))
def test_scripted_code_that_ignores_the_mode_is_refused(tmp_path, place):
    model = nn.Sequential(nn.Linear(4, 4), ForgetsTheMode(place)).eval()
    with pytest.raises(ModelError, match=r"with dropout in training mode.*training=self\.training"):
        load_model(save(model, "scripted", tmp_path), CPU)
    (warning,) = training_mode_warnings(nn.Sequential(torch.jit.script(model)))
    assert "training=self.training" in warning


def test_scripted_dropout_that_evaluation_does_not_reach_is_no_fault(tmp_path):
    class Careful(nn.Module):
        def __init__(self):
            super().__init__()
            self.auxiliary, self.off = ForgetsTheMode(0), ForgetsTheMode(1, rate=0.0)

        def forward(self, rows, samples: bool = False):
            if self.training or samples:
                rows = self.auxiliary(rows)
            return functional.dropout(self.off(rows), 0.5, self.training)

        @torch.jit.export
        def sample(self, rows):
            return functional.dropout(rows, 0.5)

    assert torch.equal(load_model(save(Careful(), "scripted", tmp_path), CPU)(ROWS), ROWS)


@pytest.mark.parametrize("form", ["scripted", "traced", "exported"])
def test_a_model_may_sample_from_its_own_probabilities(tmp_path, form):
    class Policy(nn.Module):
        def forward(self, rows):
            return torch.bernoulli(rows.sigmoid())

    assert load_model(save(Policy(), form, tmp_path), CPU)(ROWS).shape == ROWS.shape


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


def test_a_module_is_found_behind_a_function():
    net = nn.Dropout()
    over_a_global = eval("lambda rows: net(rows)", {"net": net})
    for function in (lambda rows: net(rows), over_a_global, functools.partial(map, net)):
        assert len(training_mode_warnings(function)) == 1
    assert training_mode_warnings(eval("lambda rows: rows", {"net": net})) == []


def test_a_module_may_use_the_name_modules_for_its_own_list():
    model = nn.Sequential(nn.Dropout())
    model.modules = ["encoder"]
    (warning,) = training_mode_warnings(model)
    assert "dropout in training mode" in warning
