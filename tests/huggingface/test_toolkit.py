"""Which models get the Hugging Face defaults, and what requests and scripts find there."""

import json
from functools import partial

import pytest
import torch
from support import pretrained as hub
from support.models import assert_predicts, network, write_files
from support.pretrained import SENTIMENT, TEXTS, assert_same, link_model, reference
from support.server import together

VARIABLES = {
    "SAGESERVE_PRELOAD": "transformers.pipelines",
    "OMP_NUM_THREADS": 1,
    "HF_MODEL_ID": "nobody/nothing",
}
CONFIG = '{"model_type": "bert", "architectures": ["BertForMaskedLM"]}'
PIPELINE = """
import transformers
def model_fn(model_dir):
    return transformers.pipeline("{}", model_dir)
"""

direct = pytest.mark.only_on("direct")


def classify(*args, **parameters):
    return reference("text-classification", SENTIMENT)(*args, **parameters)


def test_every_kind_of_text_body(serve):
    model, (first, second) = serve(SENTIMENT), TEXTS[:2]
    assert_same(model.invoke({"inputs": first}).json(), classify(first))
    assert_same(model.invoke(first, "text/plain; charset=utf-8").json(), classify(first))
    table = f'id,inputs\r\n1,{first}\r\n2,"{second}"\r\n'
    assert_same(model.invoke(table, "text/csv").json(), classify([first, second]))
    header, *rows = model.invoke(table, "text/csv", "text/csv").body.decode().splitlines()
    assert (header, [row.split(",")[0] for row in rows]) == (
        "label,score",
        ["POSITIVE", "NEGATIVE"],
    )

    records = [{"inputs": first}, {"inputs": second, "parameters": {"top_k": 2}}]
    lines, kind = "\n".join(map(json.dumps, records)), "application/jsonlines"
    answers = list(map(json.loads, model.invoke(lines, kind, kind).body.splitlines()))
    assert_same(answers, [classify(first), classify(second, top_k=2)])
    assert model.invoke(lines + '\n{"inputs": 3}', kind).message.startswith("Record 3: ")


@direct
def test_bad_requests_name_their_cause(serve):
    model = serve(SENTIMENT)
    for body, cause in [
        ({"inputs": "word " * 600}, '"truncation": true'),
        ({"input": "a"}, 'under "inputs"'),
        ({"inputs": []}, "has no inputs"),
        ({"inputs": "a", "parameters": {"topk": 2}}, "Did you mean top_k?"),
        ({"inputs": "a", "paramters": {"top_k": 2}}, 'Did you mean "parameters"?'),
        ({"inputs": "a", "parameters": {"top_k": "2"}}, "a whole number"),
        ({"inputs": "a", "parameters": [1]}, "must be an object"),
        ({"inputs": "a", "parameters": {"function_to_apply": "cube"}}, "one of softmax"),
        ({"inputs": "a", "parameters": {"num_workers": 9}}, "num_workers"),
        ({"inputs": "a", "stream": True}, "Only generated text"),
    ]:
        answer = model.invoke(body)
        assert (answer.status, cause in answer.message) == (400, True), answer.body
    long = {"inputs": "word " * 600, "parameters": {"truncation": True}}
    assert_same(model.invoke(long).json(), classify(long["inputs"], truncation=True))
    assert model.invoke({"inputs": "a"}, accept="text/html, image/gif, */*; q=.2").status == 200
    assert model.invoke({"inputs": "a", "parameters": {"return_all_scores": False}}).status == 200
    assert model.invoke("a", "application/xml").status == 415
    assert model.invoke({"inputs": "a"}, accept="image/png").status == 406


def test_requests_of_like_length_share_a_call_whatever_their_parameters(serve):
    script = """
        shapes = []
        def model_warmup_fn(model_dir, pipeline):
            note = lambda _, args, kwargs: shapes.append(list(kwargs["input_ids"].shape))
            pipeline.model.register_forward_pre_hook(note, with_kwargs=True)
        def output_fn(prediction, accept):
            return {"prediction": prediction, "shapes": shapes}
    """
    model = serve(SENTIMENT, "batchSize: 6\nmaxBatchDelay: 30000", {"code/inference.py": script})
    calls = [(text, {}) for text in ("good", "bad", "not bad", "so " * 99, "no " * 98)]
    calls.append(("fine", {"top_k": 2}))
    answers = together(*(partial(model.invoke, {"inputs": t, "parameters": p}) for t, p in calls))
    assert sorted(answers[0].json()["shapes"]) == [[2, 101], [4, 4]]
    for (text, parameters), answer in zip(calls, answers, strict=True):
        assert_same(answer.json()["prediction"], classify(text, **parameters))


@direct
def test_a_script_gets_the_toolkits_defaults_and_modules(serve):
    script = """
        from sagemaker_huggingface_inference_toolkit import content_types, decoder_encoder
        def model_fn(model_dir):
            return "own"
        def predict_fn(data, model):
            again = decoder_encoder.decode(decoder_encoder.encode(data), content_types.JSON)
            return {"model": model, "inputs": again["inputs"]}
    """
    model = serve(SENTIMENT, files={"code/inference.py": script})
    assert model.invoke({"inputs": [1, 2]}).json() == {"model": "own", "inputs": [1, 2]}
    assert model.invoke("inputs\n7", "text/csv").json() == {"model": "own", "inputs": ["7"]}
    answer = model.invoke('{"inputs": 1}\n{"inputs": 2}', "application/jsonlines")
    assert [each["inputs"] for each in answer.json()] == [1, 2]


@direct
def test_hooks_get_json_lines_record_by_record(serve):
    script = """
        def batch_predict_fn(inputs, model):
            return model([each["inputs"] for each in inputs])
        def output_fn(prediction, accept):
            return prediction["label"]
    """
    model = serve(SENTIMENT, files={"code/inference.py": script})
    answer = model.invoke('{"inputs": "good"}\n{"inputs": "bad"}', "application/jsonlines")
    assert answer.body == b"POSITIVE\nNEGATIVE\n"


@direct
def test_a_script_that_can_do_without_the_toolkit_keeps_its_defaults(serve):
    script = """
        try:
            from sagemaker_huggingface_inference_toolkit import decoder_encoder
        except ImportError:
            pass
        def model_fn(model_dir):
            return lambda x: x * 2
    """
    assert serve(SENTIMENT, files={"code/inference.py": script}).invoke([[1, 2]]).json() == [[2, 4]]


@direct
def test_a_pipeline_from_any_model_fn_gets_parameters(serve):
    model = serve(SENTIMENT, files={"code/inference.py": PIPELINE.format("text-classification")})
    answer = model.invoke({"inputs": "good", "parameters": {"top_k": 2}})
    assert_same(answer.json(), classify("good", top_k=2))
    assert_same(model.invoke({"inputs": "good"}).json(), classify("good"))
    assert model.invoke("good", "text/plain").status == 415  # The other hooks are as they were.


@direct
def test_other_models_are_served_as_before(endpoint):
    model = endpoint.script(files={"config.json": CONFIG})
    assert_predicts(model.invoke([[1, 2, 3, 4]]).json(), [[1, 2, 3, 4]])
    folder = write_files(endpoint.folder(), {"config.json": '{"hidden": 8}'})
    torch.save(network().state_dict(), folder / "model.pth")
    assert "is a state dict" in endpoint.try_load(folder).message


@direct
@pytest.mark.parametrize(
    ("name", "files", "without", "cause"),
    [
        (hub.MASKED, {"model-config.yaml": "hfTask: text-classification"}, (), "would be random"),
        (hub.SENTENCES, {}, ["modules.json"], "does not tell the task. Set HF_TASK"),
        (hub.RESNET, {"model-config.yaml": "hfTask: fill-mask"}, (), "cannot do fill-mask"),
        (SENTIMENT, {"model-config.yaml": "hfTask: fill_mask"}, (), "Did you mean fill-mask?"),
        (SENTIMENT, {}, ["vocab.txt", "tokenizer_config.json"], "tokenizer"),
        (SENTIMENT, {"model.safetensors": "cut"}, (), "is not a safetensors file"),
        (SENTIMENT, {"code/transformers.py": "raise ImportError('no')"}, (), "missing package"),
    ],
)
def test_a_model_that_could_only_answer_nonsense_is_refused(endpoint, name, files, without, cause):
    assert cause in endpoint.try_load(link_model(name, endpoint.folder(), files, without)).message


@direct
def test_an_exception_from_a_scripts_own_pipeline_is_not_shown_to_callers(serve):
    script = """
        import transformers

        class Enriched(transformers.TextClassificationPipeline):
            def postprocess(self, *args, **options):
                raise OSError("cannot reach db://shop:secret@orders")

        def model_fn(model_dir):
            return transformers.pipeline("text-classification", model_dir, pipeline_class=Enriched)
    """
    reply = serve(SENTIMENT, files={"code/inference.py": script}).invoke({"inputs": "a"})
    assert (reply.status, reply.message.partition(".")[0]) == (500, "predict_fn raised OSError")
