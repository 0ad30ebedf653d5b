"""Each task through the server, against transformers' own answer to each request by itself."""

import base64
import json
from functools import partial

import pytest
import torch
import transformers
from support import pretrained as hub
from support.mock_server import mock_server
from support.pretrained import CONTEXT, TEXTS, assert_same, picture, reference, saved
from support.server import together

VARIABLES = {
    "SAGESERVE_PRELOAD": "transformers.pipelines",
    "OMP_NUM_THREADS": 1,
    "SAGESERVE_MAX_IMAGE_PIXELS": 10_000,
}
BATCHES = "batchSize: 16\nmaxBatchDelay: 100\n"
LABELS = {"candidate_labels": ["travel", "a broken product", "thanks"]}
MASKS = [f"{text} It was [MASK]." for text in TEXTS] + ["[MASK] and [MASK]."]
PAIR = {"text": "A film.", "text_pair": "I liked it."}

pytestmark = pytest.mark.only_on("direct")


def assert_like_the_pipeline(model, pipeline, calls):
    bodies = [{"inputs": inputs, "parameters": parameters} for inputs, parameters in calls]
    *answers, bad = together(*(partial(model.invoke, body) for body in [*bodies, {"inputs": 7}]))
    assert bad.status == 400
    for (inputs, parameters), answer in zip(calls, answers, strict=True):
        assert_same(answer.json(), pipeline(inputs, **parameters))


@pytest.mark.parametrize(
    ("name", "task", "is_given", "texts", "parameters"),
    [
        (hub.SENTIMENT, "text-classification", False, [*TEXTS, PAIR], [{}, {"top_k": None}]),
        (
            hub.SENTIMENT,
            "text-classification",
            False,
            TEXTS[:3],
            [{"return_attention_mask": False}],
        ),
        (hub.SENTIMENT, "zero-shot-classification", True, TEXTS, [LABELS]),
        (hub.ENTITIES, "ner", False, TEXTS, [{}, {"aggregation_strategy": "simple"}]),
        (hub.MASKED, "fill-mask", False, MASKS, [{"top_k": 2}]),
        (hub.SENTENCES, "feature-extraction", True, TEXTS[:3], [{}]),
        (hub.GPT, "text-generation", False, TEXTS[:2], [{"max_new_tokens": 4, "do_sample": False}]),
    ],
    ids=lambda value: value if isinstance(value, str) and "/" not in value else "",
)
def test_text_tasks_in_a_batch(serve, name, task, is_given, texts, parameters):
    model = serve(name, BATCHES + f"hfTask: {task}" * is_given)
    calls = [(each, keywords) for each in (*texts, texts, texts[:1]) for keywords in parameters]
    assert_like_the_pipeline(model, reference(task, name), calls)


def test_a_sentence_model_answers_with_pooled_vectors(serve):
    model, features = serve(hub.SENTENCES, BATCHES), reference("feature-extraction", hub.SENTENCES)

    def pooled(inputs):
        if isinstance(inputs, list):
            return list(map(pooled, inputs))
        mean = torch.tensor(features(inputs))[0].mean(0)
        return mean / mean.norm()

    assert_like_the_pipeline(model, pooled, [(each, {}) for each in (*TEXTS, TEXTS, TEXTS[:1])])
    assert len(model.invoke(TEXTS[0], "text/plain", "text/csv").body.split(b",")) == 384


def test_question_answering(serve):
    model = serve(hub.ANSWERS, BATCHES)
    questions = {"What is the capital of France?": "Paris", "Which river is it?": "The Rhine"}
    bodies = [{"inputs": {"question": question, "context": CONTEXT}} for question in questions]
    alone = [model.invoke(body).json() for body in bodies]
    assert [CONTEXT[each["start"] : each["end"]] for each in alone] == [
        each["answer"] for each in alone
    ]
    assert alone[0]["answer"] == "Paris" and "Rhine" in alone[1]["answer"]
    rows = "".join(f'{question},"{CONTEXT}"\n' for question in questions)
    assert_same(model.invoke(f"question,context\n{rows}", "text/csv").json(), alone)
    assert_same(model.invoke(bodies[0]["inputs"]).json(), alone[0])
    lists = {"question": list(questions), "context": [CONTEXT] * 2}
    assert_same(model.invoke({"inputs": lists, "parameters": {"truncation": True}}).json(), alone)
    assert model.invoke({"inputs": {"question": "Why?"}}).status == 400


@pytest.mark.parametrize(
    ("task", "prefix", "key"),
    [
        ("", "", "generated_text"),
        ("summarization", "summarize: ", "summary_text"),
        ("translation_en_to_fr", "translate English to French: ", "translation_text"),
    ],
)
def test_text_to_text(serve, task, prefix, key):
    model, folder = serve(hub.T5, f"hfTask: {task}"), hub.downloaded(hub.T5)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    parameters = {"max_new_tokens": 8, "min_length": 0, "num_beams": 1}
    network = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder)
    tokens = network.generate(**tokenizer(prefix + CONTEXT, return_tensors="pt"), **parameters)
    text = tokenizer.decode(tokens[0], skip_special_tokens=True, clean_up_tokenization_spaces=False)
    body = {"inputs": CONTEXT, "parameters": parameters}
    assert model.invoke(body).json() == [{key: text}]
    assert model.invoke(body | {"inputs": [CONTEXT] * 2}).json() == [{key: text}] * 2
    both = {"inputs": [CONTEXT] * 2, "parameters": parameters | {"batch_size": 2}}
    assert model.invoke(both).json() == [{key: text}] * 2
    assert model.invoke(body | {"stream": True}, accept="text/plain").body.decode() == text


def test_generated_text_is_streamed(serve):
    model, parameters = serve(hub.GPT), {"max_new_tokens": 12, "do_sample": False}
    body = {"inputs": "The river", "parameters": parameters, "stream": True}
    (whole,) = reference("text-generation", hub.GPT)("The river", **parameters)

    answer = model.invoke(body)
    *pieces, last = map(json.loads, answer.body.splitlines())
    assert answer.headers["Content-Type"] == "application/jsonlines"
    assert len(pieces) > 5 and last == whole
    assert "The river" + "".join(p["token"]["text"] for p in pieces) == whole["generated_text"]
    events = model.invoke(body, accept="text/event-stream").body.split(b"\n\n")[:-1]
    assert [json.loads(event.removeprefix(b"data: ")) for event in events] == [*pieces, last]

    for wrong in ({"inputs": ["a", "b"]}, {"parameters": {"beams": 2}}, {"stream": "yes"}):
        assert model.invoke(body | wrong).status == 400
    refused = model.invoke(body | {"parameters": {"custom_generate": "nobody/nothing"}})
    assert (refused.status, "custom_generate" in refused.message) == (400, True)


@pytest.mark.only_on("direct")
def test_streams_in_one_worker_take_turns_and_keep_their_text(serve):
    script = """
        from threading import get_ident
        events = []
        def model_warmup_fn(model_dir, pipeline):
            pipeline.model.register_forward_pre_hook(lambda *_: events.append(get_ident()))
        def output_fn(prediction, accept):
            if isinstance(prediction, list):
                return [sum(a != b for a, b in zip(events, events[1:]))]
            return (piece["token"]["text"] for piece in prediction if "token" in piece)
    """
    model = serve(hub.GPT, "workerConcurrency: 4", {"code/inference.py": script})
    parameters = {"max_new_tokens": 40, "min_new_tokens": 40, "do_sample": False}
    prompts = ["The river", "One day, a", "Numbers are", "She said that the"]
    bodies = [{"inputs": text, "parameters": parameters, "stream": True} for text in prompts]
    answers = together(*(partial(model.invoke, body) for body in bodies))
    generate = reference("text-generation", hub.GPT)
    for text, answer in zip(prompts, answers, strict=True):
        assert text + answer.body.decode() == generate(text, **parameters)[0]["generated_text"]
    (changes_of_turn,) = model.invoke({"inputs": "A", "parameters": {"max_new_tokens": 1}}).json()
    assert changes_of_turn > 20


@pytest.mark.only_on("direct")
def test_requests_in_one_worker_do_not_take_each_others_parameters(serve):
    model = serve(hub.SENTIMENT, "workerConcurrency: 8")
    classify = reference("text-classification", hub.SENTIMENT)
    text, limits = "It is good, but in the end it is a very bad and dull film.", [5, 7, 12, 40] * 16
    bodies = [{"inputs": text, "parameters": {"truncation": True, "max_length": n}} for n in limits]
    answers = together(*(partial(model.invoke, body) for body in bodies))
    for body, answer in zip(bodies, answers, strict=True):
        assert_same(answer.json(), classify(text, **body["parameters"]))


def test_generation_stops_when_the_caller_hangs_up(serve):
    script = """
        calls = []
        def model_warmup_fn(model_dir, pipeline):
            pipeline.model.register_forward_hook(lambda *_: calls.append(1))
        def output_fn(prediction, accept):
            return len(calls) if isinstance(prediction, list) else prediction
    """
    model = serve(hub.GPT, files={"code/inference.py": script})
    parameters = {"max_new_tokens": 900, "min_new_tokens": 900}
    connection = model.send({"inputs": "The river", "parameters": parameters, "stream": True})
    with connection.getresponse() as response:
        assert response.read(1) == b"{"
    connection.close()
    assert model.invoke({"inputs": "A", "parameters": {"max_new_tokens": 1}}).json() < 900


def test_images(serve):
    model, classify = serve(hub.RESNET, BATCHES), reference("image-classification", hub.RESNET)
    kinds = ["png", "bmp", "tiff", "webp"]
    calls = [partial(model.invoke, saved(picture(n), k), f"image/{k}") for n, k in enumerate(kinds)]
    for number, answer in enumerate(together(*calls)):
        assert_same(answer.json(), classify(picture(number)))
    encoded = base64.b64encode(saved(picture())).decode()
    answer = model.invoke({"inputs": [encoded], "parameters": {"top_k": 1}})
    assert_same(answer.json(), classify([picture()], top_k=1))
    assert model.invoke(b"GIF89a", "image/gif").status == 400


def test_a_list_of_images_that_cannot_be_joined_or_is_too_large(serve):
    config = json.loads((hub.downloaded(hub.RESNET) / "preprocessor_config.json").read_text())
    files = {"preprocessor_config.json": json.dumps(config | {"do_resize": False})}
    model = serve(hub.RESNET, files=files)
    images = [base64.b64encode(saved(picture(seed))).decode() for seed in (0, 9)]
    alone = [model.invoke({"inputs": image}).json() for image in images]
    assert_same(model.invoke({"inputs": images}).json(), alone)
    assert "pixels in all" in model.invoke({"inputs": images * 5}).message


def test_urls_and_paths_are_refused(serve, tmp_path):
    model, fetched = serve(hub.RESNET), []
    (file := tmp_path / "a.png").write_bytes(saved(picture()))
    with mock_server(lambda request: (fetched.append(request.path), (200, b""))[1]) as url:
        for place in (f"{url}/a.png", str(file)):
            for body in (
                {"inputs": place},
                [place],
                {"inputs": {"image": place}},
            ):
                answer = model.invoke(body)
                assert (answer.status, "SAGESERVE_ALLOW_URLS" in answer.message) == (400, True)
        assert model.invoke({"inputs": 1, "parameters": {"images": url}}).status == 400
    assert not fetched


def test_a_scripts_predict_fn_gets_no_path_and_base64_as_it_was_sent(serve, tmp_path):
    model = serve(hub.RESNET, files={"code/inference.py": "def predict_fn(data, _): return data"})
    (file := tmp_path / "a.png").write_bytes(saved(picture()))
    assert "SAGESERVE_ALLOW_URLS" in model.invoke({"inputs": [str(file)]}).message
    assert model.invoke({"inputs": "QUJD"}).json() == {"inputs": "QUJD"}


def test_object_detection(endpoint):
    """With seeded weights: the small trained detectors need timm and torchvision."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.YolosConfig(**sizes, image_size=[64, 64], num_detection_tokens=3)
    transformers.YolosForObjectDetection(config).save_pretrained(folder := endpoint.folder())
    transformers.YolosImageProcessor(size={"height": 64, "width": 64}).save_pretrained(folder)
    encoded = base64.b64encode(saved(picture())).decode()
    answer = endpoint.load(folder).invoke({"inputs": encoded, "parameters": {"threshold": 0}})
    assert len(answer.json()) == 3
    detect = transformers.pipeline("object-detection", str(folder))
    assert_same(answer.json(), detect(picture(), threshold=0))


def test_speech(serve, tmp_path):
    model, listen = serve(hub.WHISPER), reference("automatic-speech-recognition", hub.WHISPER)
    assert model.invoke(hub.tone(), "audio/wav").json() == listen(hub.tone())
    assert model.invoke(b"no sound", "audio/mpeg").status == 400
    (file := tmp_path / "a.wav").write_bytes(hub.tone())
    assert "SAGESERVE_ALLOW_URLS" in model.invoke({"inputs": str(file)}).message
