"""A misspelt hook fails the load, and a helper with a similar name does not."""

import pytest
from support.models import assert_predicts, write_model

from sageserve.errors import ModelError
from sageserve.testing import Endpoint

ROWS = [[1.0, 2.0, 3.0, 4.0]]


def load(folder, script, files=None):
    with Endpoint(write_model(folder, script, files)) as endpoint:
        return endpoint.invoke(ROWS)


@pytest.mark.parametrize(
    ("name", "hook"),
    [
        *(
            (name, "predict_fn")
            for name in (
                "predict_fun", "predict_func", "predict_function", "predictfn", "predictFn",
                "Predict_FN", "predict__fn", "predict_fn_", "predict_f", "predict_nf", "predcit_fn",
                "prediction_fn",
            )
        ),
        ("modle_fn", "model_fn"),
        ("inptu_fn", "input_fn"),
        ("outputs_fn", "output_fn"),
        ("transfrom_fn", "transform_fn"),
        ("batch_predict_fun", "batch_predict_fn"),
    ],
)  # fmt: skip
def test_a_misspelt_name_fails_the_load(tmp_path, name, hook):
    with pytest.raises(ModelError, match=rf"{name} is not a hook.*Did you mean {hook}\?"):
        load(tmp_path, f"def {name}(*arguments): ...")


@pytest.mark.parametrize(
    "script",
    [
        "async def predict_fun(data, model): ...",
        "predict_fun = lambda data, model: 1",
        "import torch\n@torch.no_grad()\ndef predict_fun(data, model): ...",
        "import functools\n@functools.cache\ndef predict_fun(data, model): ...",
        "'Has predict_fun.'\ndef predict_fun(data, model): print('predict_fun')  # predict_fun",
    ],
)
def test_however_it_is_defined(tmp_path, script):
    with pytest.raises(ModelError, match="predict_fun is not a hook"):
        load(tmp_path, script)


@pytest.mark.parametrize(
    "name",
    [
        "predict", "transform", "collate_fn", "loss_fn", "preprocess_fn", "predict_df", "model_nn",
        "_predict_fun", "old_predict_fn", "predict_fn_old", "get_model_fn", "load_model_fn",
    ],
)  # fmt: skip
def test_other_names_are_helpers(tmp_path, name):
    assert_predicts(load(tmp_path, f"def {name}(*arguments): ...").json(), ROWS)


@pytest.mark.parametrize(
    "script",
    [
        "def input_func(): ...\ndef predict_fn(data, model): return input_func() or model(data)",
        "def model_func(): ...\nBUILDERS = [model_func]",
        "def model_func(): ...\nbuild = globals()['model_func']",
        "def output_func(): ...",  # The module beside it imports this.
        "from helpers import predict_fun",
        "from helpers import build as model_func",
        "from helpers import *",
        "model_fun = 'model.pt'",
        "def predict_fun(): ...\ndef predict_fn(data, model): return model(data)",
        "def transform_func(image): ...\ndef predict_fn(data, model): return model(data)",
        "def predict_fun(): ...\ndef batch_predict_fn(inputs, model): return map(model, inputs)",
    ],
)
def test_a_name_that_is_used_imported_or_not_needed_is_a_helper(tmp_path, script):
    helpers = "def predict_fun(): ...\ndef build(): from inference import output_func"
    assert_predicts(load(tmp_path, script, {"code/helpers.py": helpers}).json(), ROWS)


def test_a_script_under_another_name_fails_the_load(tmp_path):
    with pytest.raises(ModelError, match=r"SAGEMAKER_PROGRAM=serve\.py"):
        load(tmp_path, None, {"code/serve.py": "def predict_fn(data, model): ..."})
