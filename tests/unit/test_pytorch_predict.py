import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from support.defaults import CSV, JSON, JSON_LINES, NPY, NPZ, bound, for_script, npy, run, saved
from torch import nn

from sageserve.backends.pytorch import placement
from sageserve.errors import BadRequest, ModelError

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")

FORMS = {
    "eager": lambda model, *example: model,
    "scripted": lambda model, *example: torch.jit.script(model),
    "traced": lambda model, *example: torch.jit.trace(model, example),
    "frozen": lambda model, *example: torch.jit.freeze(torch.jit.trace(model.eval(), example)),
    "exported": lambda model, *example: torch.export.export(model, example).module(),
}


@pytest.fixture(params=FORMS)
def form(request):
    return FORMS[request.param]


class Scorer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(5, 2)
        self.linear = nn.Linear(2, 2)

    def forward(self, ids, features):
        return self.embedding(ids) + self.linear(features)


class Tabular(Scorer):
    """Starts with an embedding, but takes floats."""

    def forward(self, rows):
        return super().forward(rows[:, 0].long(), rows[:, 1:])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_numbers_get_the_models_dtype(form, dtype):
    layer, rows = nn.Linear(2, 2).to(dtype), torch.tensor([[1, 2]], dtype=dtype)
    model = form(layer, rows)
    for body, content_type in (
        ("[[1, 2]]", JSON),
        ("1,2", CSV),
        (npy([[1.0, 2.0]]), NPY),
        (npy([[1, 2]]), NPY),
    ):
        torch.testing.assert_close(run(model, body, content_type), layer(rows))


def test_embedding_gets_ids(form):
    layers, ids = nn.Sequential(nn.Embedding(5, 2), nn.Linear(2, 1)), torch.tensor([[1, 4]])
    model = form(layers, ids)
    for body, content_type in (("[[1, 4]]", JSON), ("1,4", CSV), (npy([[1.0, 4.0]]), NPY)):
        torch.testing.assert_close(run(model, body, content_type), layers(ids))
    assert bound(model).read(f"[[{2**60 + 1}]]", JSON).item() == 2**60 + 1


@pytest.mark.parametrize("row", [[1, 2, 3], [1, 2.5, 3]])
def test_float_model_that_starts_with_an_embedding(row):
    model = Tabular()
    assert torch.equal(run(model, json.dumps([row])), model(torch.tensor([row]).float()))


def test_models_own_error_survives_the_retry_with_floats():
    with pytest.raises(RuntimeError, match="index out of range"):
        run(torch.jit.script(nn.Embedding(2, 2)), "[9]")


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(2, 2)

    def forward(self, rows, mask):
        rows = self.layer(rows)
        return nn.functional.scaled_dot_product_attention(rows, rows, rows, mask)


@pytest.mark.parametrize("rows", [[[1, 2], [5, 3]], [[True, False], [True, True]]])
def test_a_mask_stays_boolean_when_the_features_beside_it_become_floats(form, rows):
    body = {"rows": rows, "mask": [[True, False], [True, False]]}
    layer, example = Attending(), (torch.tensor(rows).float(), torch.tensor(body["mask"]))
    torch.testing.assert_close(run(form(layer, *example), json.dumps(body)), layer(*example))


@pytest.mark.parametrize("rows", [[[1, 2], [5, 3]], [[1.5, 2], [5, 3]]])
@pytest.mark.parametrize("make", [lambda model: model, torch.jit.script])
def test_a_mask_of_integers_is_not_added_to_the_scores_of_attention(make, rows):
    with pytest.raises(BadRequest, match=r"no mask of integers\. Send true and false"):
        run(make(Attending()), json.dumps({"rows": rows, "mask": [[1, 0], [1, 0]]}))


def test_a_mask_of_integers_is_known_by_its_position_too():
    body = saved(np.savez, np.array([[1, 2], [5, 3]]), np.array([[1, 0], [1, 0]]))
    with pytest.raises(BadRequest, match="no mask of integers"):
        run(Attending(), body, NPZ)


def test_a_mask_becomes_floats_if_the_model_needs_that():
    class Pooling(Attending):
        def forward(self, rows, mask):
            return mask @ self.layer(rows)

    model, rows, mask = Pooling(), [[1, 2], [5, 3]], [[True, False]]
    expected = model(torch.tensor(rows).float(), torch.tensor(mask).float())
    assert torch.equal(run(model, json.dumps({"rows": rows, "mask": mask})), expected)


def test_named_arrays_become_arguments(form):
    scorer, example = Scorer(), (torch.tensor([3]), torch.tensor([[0.5, 1]]))
    model = form(scorer, *example)
    for body, content_type in (
        ('{"features": [[0.5, 1]], "ids": [3]}', JSON),
        ('{"features": [0.5, 1], "ids": 3}\n', JSON_LINES),
        (saved(np.savez, features=[[0.5, 1]], ids=[3]), NPZ),
        (saved(np.savez, [3], [[0.5, 1]]), NPZ),
    ):
        torch.testing.assert_close(run(model, body, content_type), scorer(*example))
    with pytest.raises(BadRequest, match=r"\['ids'\], but the model takes \['ids', 'features'\]"):
        run(model, '{"ids": [3]}')


def test_model_with_several_inputs_refuses_a_bare_array():
    with pytest.raises(BadRequest, match=r"\['ids', 'features'\].*JSON object"):
        run(Scorer(), "[1]")


def test_program_exported_with_keywords():
    layer, rows = nn.Linear(1, 1), torch.ones(1, 1)
    model = torch.export.export(layer, (), {"input": rows}).module()
    assert run(model, "[[1]]") == run(model, '{"input": [[1]]}') == layer(rows)


def test_annotated_arguments_keep_their_json_type():
    class Counter(nn.Module):
        def forward(self, words: list[str], sizes: list[int], scale: float = 1.0):
            return (len(words) + sizes[0]) * scale

    for model in (Counter(), torch.jit.script(Counter())):
        assert run(model, '{"words": ["a"], "sizes": [2], "scale": 0.5}') == 1.5


def test_unknown_annotation_still_gets_a_tensor():
    def model(rows: "Rows"):  # noqa: F821
        return rows

    assert run(model, "[1]").dtype is torch.float32


def test_module_that_takes_a_dict_gets_it_whole():
    class Picker(nn.Module):
        def forward(self, batch: dict[str, torch.Tensor]):
            return batch["x"]

    assert run(torch.jit.script(Picker()), '{"x": [0.5]}').tolist() == [0.5]


@pytest.mark.parametrize("value", [["a", "b"], {"question": "why", "top": 2}, "text"])
def test_plain_callable_gets_other_json_as_parsed(value):
    assert run(lambda data: data, json.dumps(value)) == value


def test_model_without_weights_keeps_the_arrays_dtype():
    assert run(nn.Identity(), npy([0.1]), NPY).dtype is torch.float64
    assert run(nn.Identity(), "[1]").dtype is torch.float32


def test_dtype_setting_wins():
    assert run(nn.Identity(), f"[{2**60 + 1}]", input_dtype="int64").item() == 2**60 + 1
    assert for_script("1,0", CSV, input_dtype="bool").tolist() == [True, False]


@pytest.mark.parametrize(
    ("dtype", "value"), [("int64", "1.5"), ("int64", "NaN"), ("int64", "1e30"), ("uint8", "-1")]
)
def test_integers_are_never_rounded_or_wrapped(dtype, value):
    with pytest.raises(BadRequest, match=f"{dtype}, which cannot hold"):
        run(nn.Identity(), f"[{value}]", input_dtype=dtype)


def test_data_from_a_scripts_input_fn():
    model = Scorer()
    ids, features = torch.tensor([3]), torch.tensor([[0.5, 1]], dtype=torch.float64)
    expected = model(ids, features.float())
    for data in ((ids, features), {"ids": ids.numpy(), "features": features}):
        assert torch.equal(bound(model).call_model(data), expected)


def test_only_the_default_predict_turns_off_training_and_gradients():
    model = nn.Sequential(nn.Linear(1, 1), nn.Dropout())
    bound(model, default_predict=False)
    assert model.training
    assert not run(model, "[1]").requires_grad
    assert not model.training and torch.is_grad_enabled()


@pytest.mark.parametrize("model", [(nn.Identity(), "tokenizer"), {"net": nn.Identity()}, None])
def test_model_that_cannot_be_called(model):
    with pytest.raises(ModelError, match="define predict_fn"):
        run(model, "[1]")


@pytest.mark.parametrize(
    ("available", "gpu_id", "expected"),
    [(False, 1, "cpu"), (True, 1, "cuda:1"), (True, None, "cuda")],
)
def test_worker_device(monkeypatch, available, gpu_id, expected):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: available)
    assert str(placement.worker_device(gpu_id)) == expected


@pytest.fixture
def meta_gpu(monkeypatch):
    """Makes the meta device stand in for a GPU, and records which GPU was asked for."""
    asked = []

    def worker_device(gpu_id):
        asked.append(gpu_id)
        return torch.device("meta")

    monkeypatch.setattr("sageserve.backends.pytorch.backend.worker_device", worker_device)
    return asked


def test_default_predict_moves_the_model_to_the_workers_gpu(meta_gpu):
    model = nn.Linear(1, 1)
    assert run(model, "[1]", gpu_id=2).is_meta and model.weight.is_meta
    assert set(meta_gpu) == {2}


def test_a_model_that_its_loader_placed_stays_there():
    model = nn.Linear(1, 1, device="meta")
    placement.prepare(model, torch.device("cuda:1"))
    assert bound(model).call_model(torch.ones(1)).is_meta


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_scripts_input_goes_where_the_weights_are(meta_gpu, device):
    defaults = bound(nn.Linear(1, 1, device=device), default_predict=False, gpu_id=2)
    assert defaults.read("[1]", JSON).device.type == device


def test_input_of_an_opaque_model_goes_to_plain_cuda(meta_gpu):
    assert bound(("net", "vocabulary"), default_predict=False, gpu_id=2).read("[1]", JSON).is_meta
    assert meta_gpu == [None]


def test_importing_the_defaults_loads_nothing_optional():
    code = (
        "import sys, torch, sageserve.backends.pytorch.backend\n"
        "heavy = {'PIL', 'scipy', 'sagemaker_inference.decoder', 'torch._inductor'}\n"
        "print(heavy & set(sys.modules), torch.cuda.is_initialized())"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set() False\n"
