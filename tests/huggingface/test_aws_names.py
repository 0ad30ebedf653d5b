"""Scripts that were written for AWS's Hugging Face toolkit, or for transformers 4."""

import json
import logging

import pytest
from support import pretrained as hub
from support.pretrained import CONTEXT, SENTIMENT, assert_same, link_model, reference

from sageserve.errors import ModelError
from sageserve.testing import Endpoint

version_5 = pytest.mark.skipif(hub.IS_VERSION_4, reason="transformers 4 has all of these.")
TOOLKIT = "sagemaker_huggingface_inference_toolkit"


def classify(text, **parameters):
    return reference("text-classification", SENTIMENT)(text, **parameters)


def with_script(name, folder, script):
    return link_model(name, folder, {"code/inference.py": script})


def test_a_script_loads_its_pipeline_with_get_pipeline(tmp_path):
    script = f"""
        from {TOOLKIT}.transformers_utils import (
            _is_gpu_available, get_pipeline, infer_task_from_model_architecture
        )
        def model_fn(model_dir):
            task = infer_task_from_model_architecture(model_dir + "/config.json")
            device = 0 if _is_gpu_available() else -1
            return get_pipeline(task, device, model_dir, function_to_apply="none", framework="pt")
    """
    with Endpoint(with_script(SENTIMENT, tmp_path, script)) as model:
        answer = model.invoke({"inputs": "good"})
    assert_same(answer.json(), classify("good", function_to_apply="none"))


def test_get_pipeline_has_the_tasks_that_transformers_5_dropped(tmp_path):
    script = f"""
        from {TOOLKIT} import transformers_utils
        def model_fn(model_dir):
            return transformers_utils.get_pipeline("question-answering", -1, model_dir)
        def predict_fn(data, model):
            return model(question=data["q"], context=data["c"])["answer"].split()
    """
    with Endpoint(with_script(hub.ANSWERS, tmp_path, script)) as model:
        answer = model.invoke({"q": "What is the capital of France?", "c": CONTEXT})
    assert answer.json() == ["Paris"]


def test_a_script_calls_the_handler_services_steps(tmp_path):
    script = f"""
        from {TOOLKIT}.handler_service import HuggingFaceHandlerService
        service = HuggingFaceHandlerService()
        model_fn, transform_fn = service.load, service.transform_fn
    """
    with Endpoint(with_script(SENTIMENT, tmp_path, script)) as model:
        answer = model.invoke({"inputs": "good", "parameters": {"top_k": 2}})
        assert model.invoke({"inputs": "good", "parameters": {"num_workers": 9}}).status == 400
    assert_same(answer.json(), classify("good", top_k=2))


def test_a_handler_extends_the_handler_service(tmp_path):
    handler = f"""
        from {TOOLKIT} import handler_service
        class Labels(handler_service.HuggingFaceHandlerService):
            def predict(self, data, model):
                return [each["label"] for each in super().predict(data, model)]
    """
    manifest = json.dumps({"model": {"modelName": "labels", "handler": "labels.py"}})
    files = {"labels.py": handler, "MAR-INF/MANIFEST.json": manifest}
    with Endpoint(link_model(SENTIMENT, tmp_path, files)) as model:
        assert model.invoke({"inputs": ["good", "bad"]}).json() == ["POSITIVE", "NEGATIVE"]
        assert model.invoke("inputs\ngood", "text/csv").json() == ["POSITIVE"]


@pytest.mark.parametrize(
    ("statement", "advice"),
    [
        (f"from {TOOLKIT} import serving", r"toolkit\.serving, which sageserve does not"),
        (f"import {TOOLKIT}.optimum_utils", r"toolkit\.optimum_utils, which sageserve does not"),
        (
            f"from {TOOLKIT} import transformers_utils as t; t.wrap_conversation_pipeline",
            r"utils\.wrap_conversation_pipeline, which sageserve does not",
        ),
        pytest.param(
            "from transformers import pipeline; pipeline('translation_en_to_de', model_dir)",
            "translation_en_to_de.*transformers<5.*get_pipeline",
            marks=version_5,
        ),
        pytest.param(
            "from transformers import AutoModelForVision2Seq",
            "AutoModelForVision2Seq.*transformers<5",
            marks=version_5,
        ),
    ],
)
def test_a_part_that_is_gone_is_named_with_the_way_out(tmp_path, statement, advice):
    folder = with_script(hub.T5, tmp_path, f"def model_fn(model_dir):\n    {statement}")
    with pytest.raises(ModelError, match=advice), Endpoint(folder):
        pass


@version_5
def test_a_model_that_transformers_5_dropped_is_named(tmp_path):
    config = {"model_type": "nezha", "architectures": ["NezhaForMaskedLM"]}
    folder = link_model(hub.MASKED, tmp_path, {"config.json": json.dumps(config)})
    with pytest.raises(ModelError, match=r"nezha.*transformers<5"), Endpoint(folder):
        pass


@version_5
def test_a_task_that_transformers_5_replaces_is_named_in_the_log(tmp_path, caplog, monkeypatch):
    logger = logging.getLogger("transformers.pipelines")
    monkeypatch.setattr(logger, "handlers", [caplog.handler])
    script = """
        import transformers
        def model_fn(model_dir):
            return transformers.pipeline("image-to-text", model_dir)
    """
    with pytest.raises(TypeError), Endpoint(with_script(hub.GPT, tmp_path, script)):
        pass
    assert "image-to-text, which only transformers 4 has. Either pin" in caplog.text
