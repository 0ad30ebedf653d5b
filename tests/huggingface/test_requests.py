"""Nothing in a request is dropped or cut in silence, and its limits hold before the model runs."""

import base64
import io
import itertools
import json
import random
import re
import types
import wave

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from support import pretrained as hub
from support import tiny_tasks
from support.defaults import executor_for, request
from support.pretrained import CONTEXT, IS_VERSION_4, assert_same, reference
from support.tiny_tasks import POSITIONS, Served, served

from sageserve.backends.huggingface.tasks.catalog import task_for
from sageserve.backends.huggingface.tasks.limits import token_limit
from sageserve.config.settings import Settings
from sageserve.errors import ModelError

CLASSIFY, ZERO_SHOT, TAG = "text-classification", "zero-shot-classification", "token-classification"
GENERATE, SUMMARIZE, ANSWER = "text-generation", "summarization", "question-answering"
LONG = "word " * 100
GREEDY = {"do_sample": False, "max_new_tokens": 3}


def library(task, **options):
    return transformers.pipeline(task, str(tiny_tasks.saved(task)), **options)


def script(**hooks):
    module = types.ModuleType("inference")
    vars(module).update(hooks)
    return module


# Keys.


def test_a_key_that_names_a_parameter_or_an_input_counts():
    model, classify = served(CLASSIFY), library(CLASSIFY)
    pairs = [{"text": "good", "text_pair": "bad"}, {"text": "a day", "text_pair": "so, so"}]
    for body, wanted in [
        ({"inputs": "good", "top_k": 2, "id": 7, "options": {}}, classify("good", top_k=2)),
        ({"text": "good", "top_k": 2, "id": 7}, classify("good", top_k=2)),
        ({"inputs": "good", "text_pair": "bad"}, classify(pairs[:1])),
        ({"inputs": "good", "parameters": {"text_pair": "bad"}}, classify(pairs[:1])),
        ({"inputs": ["good", "a day"], "text_pair": ["bad", "so, so"]}, classify(pairs)),
        ({"text": ["good", "a day"], "text_pair": ["bad", "so, so"]}, classify(pairs)),
        ({"inputs": [pairs[0] | {"id": 1}, pairs[1]]}, classify(pairs)),
        ([{"text": "good", "parameters": {"top_k": 2}}], classify(["good"], top_k=2)),
        ({"inputs": [[["good", "bad"]]]}, classify(pairs[:1])),
    ]:
        assert_same(model.invoke(body).json(), wanted)
    for header in ("inputs,text_pair,id", "Text, TEXT PAIR,id"):
        table = f'{header}\ngood,bad,1\na day,"so, so",2'
        assert_same(model.invoke(table, "text/csv").json(), classify(pairs))
    wanted = [classify("good", top_k=2), *classify("bad")]
    assert_same(model.invoke("inputs,top_k\ngood,2\nbad,", "text/csv").json(), wanted)
    table = 'inputs,parameters\ngood,"{""top_k"": 2}"\nbad,'
    assert_same(model.invoke(table, "text/csv").json(), wanted)
    generated = served(GENERATE).invoke({"inputs": "A", **GREEDY}).json()
    assert generated == library(GENERATE)("A", **GREEDY)
    table = "inputs,max_new_tokens,do_sample\nA,3,FALSE"
    assert served(GENERATE).invoke(table, "text/csv").json() == [generated]
    for labels in ("p, q", '[""p"", ""q""]', "['p', 'q']"):
        (result,) = (
            served(ZERO_SHOT).invoke(f'inputs,candidate_labels\na,"{labels}"', "text/csv").json()
        )
        assert sorted(result["labels"]) == ["p", "q"]


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"inputs": "a", "params": {"top_k": 2}}, 'Did you mean "parameters"?'),
        ({"text": "a", "paramters": {"top_k": 2}}, 'Did you mean "parameters"?'),
        ({"inputs": "a", "text": "b"}, "text two values"),
        ({"inputs": "a", "top_k": 1, "parameters": {"top_k": 2}}, "top_k two values"),
        ({"inputs": ["a", "b"], "text_pair": ["c"]}, "equally long"),
        ({"inputs": ["a", 3]}, "Input 2: An input is 3"),
        ({"inputs": {"text": "a", "padding": "max_length", "max_length": 10**9}}, "max_length"),
    ],
)
def test_a_key_that_cannot_count_is_refused(body, cause):
    assert cause in served(CLASSIFY).refusal(body)


def test_a_scripts_own_predict_gets_the_body_as_it_was_sent():
    model = Served(CLASSIFY, script=script(predict_fn=lambda data, _: data))
    body = {"inputs": LONG, "params": 1, "top_k": "x"}
    assert model.invoke(body).json() == body
    assert model.invoke("inputs,text_pair\na,b", "text/csv").json() == {"inputs": ["a"]}


def test_parameters_that_transformers_5_has_dropped():
    model, classify = served(CLASSIFY), library(CLASSIFY)
    order = list(classify.model.config.id2label.values())
    by_id = sorted(classify("good", top_k=None), key=lambda each: order.index(each["label"]))
    assert by_id != classify("good", top_k=None)
    assert_same(model.ask("good", return_all_scores=True), [by_id])
    assert_same(model.ask(["good"] * 2, return_all_scores=True), [by_id] * 2)
    assert_same(model.ask("good", return_all_scores=True, top_k=1), classify("good", top_k=1))
    if IS_VERSION_4:
        assert_same(by_id, classify("good", return_all_scores=True)[0])

    grouped = library(TAG)(CONTEXT, aggregation_strategy="first")
    assert_same(served(TAG).ask(CONTEXT, grouped_entities=True, ignore_subwords=True), grouped)
    body = {"inputs": "A", "parameters": {"penalty_alpha": 0.6}}
    assert "pin transformers<" in served(GENERATE).refusal(body)


@pytest.mark.parametrize("change", ["compiled", "scripted"])
def test_a_scripts_pipeline_may_have_a_compiled_model(change):
    classify = library(CLASSIFY)
    wanted = classify("good")
    if change == "compiled":
        classify.model = torch.compile(classify.model, backend="eager", fullgraph=True)
    else:
        classify.model.classifier = torch.jit.script(classify.model.classifier)
    executor, _ = executor_for(script(model_fn=lambda _: classify))
    ((_, reply),) = executor.run([request(b'{"inputs": "good"}')])
    assert_same(json.loads(reply.body), wanted)


# Long texts.


@pytest.mark.parametrize("strategy", ["none", "simple", "first", "average", "max"])
def test_entities_are_found_in_all_of_a_long_text(strategy):
    model = served("ner", hub.downloaded(hub.ENTITIES), max_input_tokens=32)
    text = "The weather was mild and nothing happened. " * 7 + "Angela Merkel flew to Okinawa."
    found = model.ask(text, aggregation_strategy=strategy)
    assert len(model.calls) > 2 and max(length for _, length in model.calls) == 32
    wanted = reference("ner", hub.ENTITIES)(text, aggregation_strategy=strategy)
    assert wanted and [each | {"score": 0} for each in found] == [e | {"score": 0} for e in wanted]


def test_names_at_the_very_end_are_found():
    """In the last of BERT's 512 positions, this model finds only the second."""
    filler = "The weather was mild and nothing at all happened. "
    text = filler * 57 + "Angela Merkel flew to Okinawa."
    found = served("ner", hub.downloaded(hub.ENTITIES)).ask(text, aggregation_strategy="first")
    assert [text[each["start"] : each["end"]] for each in found] == ["Angela Merkel", "Okinawa"]


@pytest.mark.parametrize("strategy", ["none", "simple", "max"])
def test_windows_and_pieces_label_each_token_once(strategy, tmp_path, monkeypatch):
    """With no layers and no positions, a token's label is the same in any window."""
    folder = tiny_tasks.save(TAG, tmp_path, num_hidden_layers=0, max_position_embeddings=4096)
    whole = transformers.pipeline(TAG, str(folder), aggregation_strategy=strategy)
    whole.tokenizer.model_max_length = 4096
    model = Served(TAG, folder, max_input_tokens=50)
    for each in (whole, model.pipeline):
        each.model.bert.embeddings.position_embeddings.weight.data.zero_()
    monkeypatch.setattr("sageserve.backends.huggingface.tasks.token_classification._PIECE", 3000)
    words = [*CONTEXT.split(), "Größenwahn", "👍", "\n", "東京"]
    text = " ".join(random.Random(0).choices(words, k=1900))
    assert_same(model.ask(text, aggregation_strategy=strategy), whole(text))


@pytest.mark.parametrize(
    ("task", "inputs", "parameters", "count"),
    [
        (CLASSIFY, LONG, {}, 102),
        (CLASSIFY, {"text": "a", "text_pair": LONG}, {}, 104),
        (CLASSIFY, LONG * 100, {}, 10_002),
        (ZERO_SHOT, LONG, {"candidate_labels": ["a", "b c"]}, 109),
        ("fill-mask", "[MASK] " + LONG, {}, 103),
        ("feature-extraction", LONG, {}, 102),
        (GENERATE, LONG, {}, 101),
        (ANSWER, {"question": LONG, "context": "a"}, {}, 104),
        (TAG, LONG.split(), {"is_split_into_words": True}, 102),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 30 else "",
)
def test_a_text_that_is_too_long_is_refused_with_both_counts(task, inputs, parameters, count):
    message = served(task).refusal({"inputs": inputs, "parameters": parameters})
    assert f"has {count} tokens" in message and f"at most {POSITIONS}" in message
    assert "SAGESERVE_MAX_INPUT_TOKENS" in message


@pytest.mark.parametrize("side", ["left", "right"])
def test_truncation_gives_the_librarys_answer_for_a_text_of_any_size(side, tmp_path):
    model, classify = Served(CLASSIFY), library(CLASSIFY)
    model.pipeline.tokenizer.truncation_side = classify.tokenizer.truncation_side = side
    text = " ".join(random.Random(1).choices([*CONTEXT.split(), "x" * 150, " " * 90], k=3000))
    for inputs in (text, {"text": "good", "text_pair": text}):
        wanted = classify(inputs, truncation=True, max_length=POSITIONS)
        assert_same(model.ask(inputs, truncation=True), wanted)
        assert (model.usage.input_tokens, model.usage.cut_inputs) == (POSITIONS, 1)
    body = {"inputs": " " * 2**21, "truncation": True}
    assert "hardly a token" in model.refusal(body)


def test_other_tasks_cut_a_text_when_they_are_asked_to():
    labels, text = {"candidate_labels": ["a", "b c"]}, CONTEXT * 200
    zero_shot = library(ZERO_SHOT)
    zero_shot.tokenizer.model_max_length = POSITIONS
    assert_same(served(ZERO_SHOT).ask(text, **labels, truncation=True), zero_shot(text, **labels))

    generate, model = library(GENERATE), served(GENERATE)
    ids = generate.tokenizer(text)["input_ids"]
    for cutting, kept in [
        ({"truncation": True}, ids[: POSITIONS - 3]),
        ({"handle_long_generation": "hole"}, ids[3 - POSITIONS :]),
    ]:
        new = generate.model.generate(torch.tensor([kept]), **GREEDY)[0, -3:]
        (result,) = model.ask(text, **GREEDY, **cutting)
        assert result["generated_text"] == text + generate.tokenizer.decode(new)
    assert model.ask("A", **GREEDY, prefix=LONG, truncation=True) and model.usage.cut_inputs == 1
    assert served(SUMMARIZE).ask(text, truncation=True, max_new_tokens=2)
    assert served(SUMMARIZE).usage.cut_inputs == 1


def test_a_chat_is_never_cut():
    model = Served(GENERATE)
    model.pipeline.tokenizer.chat_template = (
        "{% for m in messages %}{{ m.content + '.' }}{% endfor %}"
    )
    chat = [{"role": "user", "content": "Hi"}]
    assert model.ask(chat, **GREEDY, truncation=True) == model.pipeline(chat, **GREEDY)
    body = {"inputs": [{"role": "user", "content": LONG}], "truncation": True}
    assert "fewer or shorter messages" in model.refusal(body)
    assert "chat template cannot" in model.refusal([{"role": "user", "content": None}])


def test_an_embedding_cuts_a_long_text_unless_told_not_to():
    model = Served("sentence-embeddings", hub.downloaded(hub.SENTENCES), max_response_size=2**20)
    assert_same(model.ask(LONG * 500), model.ask("word " * 254))
    assert "has 302 tokens" in model.refusal({"inputs": LONG * 3, "truncation": False})
    assert len(model.ask("word " * 254, truncation=False)) == 384
    assert "TS_MAX_RESPONSE_SIZE" in model.refusal({"inputs": ["a"] * 1000})


def test_one_long_record_among_many_is_named_before_the_model_runs():
    texts = ["good"] * 700 + [LONG] + ["bad"] * 299
    assert served(CLASSIFY).refusal({"inputs": texts}).startswith("Input 701: ")
    lines = "\n".join(json.dumps({"inputs": text}) for text in texts)
    assert served(CLASSIFY).refusal(lines, "application/jsonlines").startswith("Record 701: ")


@pytest.mark.parametrize(
    ("kind", "options", "setting", "tokens"),
    [
        ("Bert", {}, None, 512),
        ("Bert", {}, 100, 100),
        ("Bert", {}, 9000, 512),
        ("Roberta", {"max_position_embeddings": 514}, None, 512),
        ("MPNet", {"max_position_embeddings": 514}, None, 512),
        ("DebertaV2", {"position_biased_input": False, "relative_attention": True}, None, 2048),
        ("T5", {"n_positions": 512}, None, 2048),
        ("T5", {}, 9000, 9000),
        ("Llama", {"max_position_embeddings": 4096}, None, 4096),
        ("LED", {"encoder_layers": 1, "max_encoder_position_embeddings": 9216}, None, 9216),
    ],
)
def test_the_limit_on_tokens_follows_the_models_positions(kind, options, setting, tokens):
    with torch.device("meta"):
        model = getattr(transformers, f"{kind}Model")(
            getattr(transformers, f"{kind}Config")(**options, num_hidden_layers=1)
        )
    assert token_limit(model, Settings(max_input_tokens=setting)).tokens == tokens


# Parameters that would run away.


@pytest.mark.parametrize(
    ("task", "inputs", "parameters", "cause"),
    [
        (SUMMARIZE, CONTEXT * 360, {}, "raise SAGESERVE_MAX_INPUT_TOKENS"),
        (SUMMARIZE, "a", {"max_new_tokens": 8193}, "raise SAGESERVE_MAX_NEW_TOKENS"),
        (SUMMARIZE, "a", {"generate_kwargs": {"max_length": 10**12}}, "SAGESERVE_MAX_NEW_TOKENS"),
        (SUMMARIZE, "a", {"num_return_sequences": 17}, "4 x 17"),
        (GENERATE, "a", {"max_new_tokens": POSITIONS}, "SAGESERVE_MAX_NEW_TOKENS"),
        (GENERATE, "a", {"num_beams": 10**6}, "SAGESERVE_MAX_SEQUENCES"),
        (GENERATE, "a", {"num_return_sequences": 65}, "SAGESERVE_MAX_SEQUENCES"),
        (GENERATE, "a", {"no_repeat_ngram_size": 10**9}, "no_repeat_ngram_size"),
        (GENERATE, "a", {"output_hidden_states": True}, "output_hidden_states"),
        (GENERATE, "a", {"cache_implementation": "static"}, "cache_implementation"),
        (GENERATE, "a", {"stop_strings": ["x" * 10**5]}, "stop_strings"),
        (GENERATE, "a", {"generation_config": {"num_beams": 999}}, "generation_config"),
        (CLASSIFY, ["a"] * 100_001, {}, "SAGESERVE_MAX_INPUTS"),
        (CLASSIFY, "a", {"padding": True, "pad_to_multiple_of": 10**9}, "pad_to_multiple_of"),
        (ZERO_SHOT, ["a"] * 400, {"candidate_labels": ["b"] * 400}, "SAGESERVE_MAX_INPUTS"),
        (ZERO_SHOT, "a", {"candidate_labels": "b", "hypothesis_template": "{:>999999999}"}, "{}"),
        ("fill-mask", "[MASK]" * 50, {"top_k": 30_000}, "SAGESERVE_MAX_INPUTS"),
        (TAG, LONG, {"stride": POSITIONS - 3}, "stride"),
        (ANSWER, {"question": "a", "context": LONG}, {"max_seq_len": 10**9}, "max_seq_len"),
        (ANSWER, {"question": "a", "context": LONG * 2000}, {"doc_stride": 59}, "MAX_INPUTS"),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else "",
)
def test_a_request_that_would_run_away_is_refused_at_once(task, inputs, parameters, cause):
    assert cause in served(task).refusal({"inputs": inputs, "parameters": parameters})


@pytest.mark.parametrize(
    ("task", "large"),
    [
        (CLASSIFY, {"inputs": ["a"] * 40}),
        (ZERO_SHOT, {"inputs": "a", "candidate_labels": list(map(str, range(40)))}),
        (TAG, {"inputs": "It is Bob. " * 400}),
        (ANSWER, {"question": "Who?", "context": "It is Bob. " * 400}),
        (ANSWER, {"question": "Who?", "context": "It is Bob. " * 40, "doc_stride": 55}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_batchs_small_request_is_answered_before_its_large_one_begins(task, large):
    executor, _ = executor_for(None, tiny_tasks.saved(task), 8, hf_task=task)
    small = executor.backend.capabilities.example
    requests = [request(json.dumps(large).encode()), request(small.encode())]
    answered, reply = next(answers := executor.run(requests))
    assert (answered, reply.status, requests[0].usage) == (requests[1], 200, None)
    assert next(answers)[1].status == 200


def test_the_limits_are_settings():
    model = Served(GENERATE, max_new_tokens=5, max_sequences=2, max_inputs=2)
    assert len(model.ask("A", num_return_sequences=2, do_sample=True, min_new_tokens=50)) == 2
    assert (len(model.calls), model.usage.generated_tokens) == (5, 10)
    assert "limit is 5" in model.refusal({"inputs": "A", "max_new_tokens": 6})
    assert "limit is 2" in model.refusal({"inputs": "A", "num_beams": 3})
    assert "limit is 2" in model.refusal({"inputs": ["A"] * 3})
    lifted = Served(CLASSIFY, batch_transform=True)
    assert lifted.refusal({"inputs": [LONG] + ["a"] * 100_000}).startswith("Input 1: ")


def test_generation_ends_where_the_request_or_the_positions_say():
    model = served(GENERATE)
    (result,) = model.ask("A b", max_length=9, min_length=9, return_tensors=True)
    assert len(result["generated_token_ids"]) == 9
    (result,) = model.ask("A b", min_length=999, return_tensors=True)
    assert len(result["generated_token_ids"]) == POSITIONS


def test_stop_strings_end_the_text_where_the_library_does():
    model, generate = served(GENERATE), library(GENERATE)
    options = {"do_sample": False, "max_new_tokens": 12, "repetition_penalty": 9.0}
    whole = model.ask("The end", **options)[0]["generated_text"]
    for stops in ([whole[20:31]], ["never", whole[40]], ["end"], [whole[5:9]]):
        wanted = generate("The end", **options, stop_strings=stops, tokenizer=generate.tokenizer)
        assert model.ask("The end", **options, stop_strings=stops) == wanted
    assert (
        len(model.ask("The end", **options, stop_sequence=whole[20:31])[0]["generated_text"]) < 45
    )


def test_many_labels_give_the_librarys_scores():
    labels = [f"label {number}" for number in range(70)]
    wanted = library(ZERO_SHOT)("good", candidate_labels=labels)
    assert_same(served(ZERO_SHOT).ask("good", candidate_labels=labels), wanted)


VALUES = [None, True, False, 0, 1, 2, 3, -1, 0.5, 1e-30, 1e30, 60, 10**4, 10**10, "", "a", "first"]
VALUES += [
    "\ud800",
    "max_length",
    "only_second",
    "left",
    "hole",
    [],
    [0],
    [[1]],
    ["a"],
    [1, 0.5],
    {},
]
VALUES += [[10**6], [[10**6]], [[[1], 2]], {"truncation": True}, {"max_new_tokens": 2}, "{}"]


@pytest.mark.parametrize("task", tiny_tasks.MODELS)
def test_no_value_of_any_parameter_fails_the_model(task, size):
    model, chance = served(task, max_new_tokens=4), random.Random(task)
    declared = task_for(model.pipeline, Settings())
    example, statuses = declared.example(), set()
    given = {"candidate_labels": ["a", "b"]} if task == ZERO_SHOT else {}
    usable = [
        (name, value)
        for name in declared.parameter_types
        for value in VALUES
        if _fits(declared, name, value)
    ]
    for _ in range(size(60, 3000)):
        parameters = given | dict(chance.sample(usable, chance.randint(1, 3)))
        if chance.random() < 0.1:
            parameters[chance.choice(list(declared.parameter_types))] = chance.choice(VALUES)
        inputs = chance.choice([example["inputs"]] * 3 + [[example["inputs"]] * 2, LONG, ""])
        answer = model.invoke({"inputs": inputs, "parameters": parameters})
        assert answer.status == 200 or (answer.status, model.calls) == (400, []), parameters
        statuses.add(answer.status)
    assert statuses == {200, 400}


def _fits(task, name, value):
    try:
        return value is not None and task.parameter_types[name].convert(value) is not None
    except Exception:
        return False


# Media.


def silence(seconds):
    file = io.BytesIO()
    with wave.open(file, "wb") as sound:
        sound.setparams((1, 2, 8000, 0, "NONE", ""))
        sound.writeframes(bytes(16_000 * seconds))
    return file.getvalue()


def test_long_speech_is_transcribed_and_longer_speech_refused():
    task = "automatic-speech-recognition"
    model = Served(task, hub.downloaded(hub.WHISPER), max_audio_seconds=45)
    listen, short = reference(task, hub.WHISPER), {"max_new_tokens": 3, "num_beams": 1}
    wanted = listen(silence(41), return_timestamps=True, generate_kwargs=dict(short))
    assert model.ask(base64.b64encode(silence(41)).decode(), **short) == {"text": wanted["text"]}
    assert "SAGESERVE_MAX_AUDIO_SECONDS" in model.refusal(silence(50), "audio/wav")
    body = {"inputs": np.zeros(1600).tolist(), "max_new_tokens": 445}
    assert "SAGESERVE_MAX_NEW_TOKENS" in model.refusal(body)
    body = {"inputs": np.zeros(1600).tolist(), "chunk_length_s": 10, "stride_length_s": 4.999}
    assert "strides" in model.refusal(body)
    assert "1 to 30" in model.refusal(body | {"chunk_length_s": 60})
    old = {"forced_decoder_ids": listen.tokenizer.get_decoder_prompt_ids("translate", "french")}
    wanted = listen(hub.tone(), generate_kwargs=short | {"language": "fr", "task": "translate"})
    assert model.ask(base64.b64encode(hub.tone()).decode(), **short, generate_kwargs=old) == wanted


@pytest.mark.parametrize("kind", ["CTC", "SequenceClassification"])
def test_a_model_of_raw_sound_reads_a_bounded_length_at_once(kind, tmp_path):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Wav2Vec2Config(**sizes, conv_dim=[4] * 7, vocab_size=4)
    getattr(transformers, f"Wav2Vec2For{kind}")(config).save_pretrained(tmp_path)
    transformers.Wav2Vec2FeatureExtractor().save_pretrained(tmp_path)
    (tmp_path / "vocab.json").write_text('{"<pad>": 0, "<unk>": 1, "|": 2, "A": 3}')
    transformers.Wav2Vec2CTCTokenizer(str(tmp_path / "vocab.json")).save_pretrained(tmp_path)
    model = Served(None, tmp_path, max_input_tokens=100)
    assert (model.invoke(silence(2), "audio/wav").status, len(model.calls)) == (200, 1)
    if kind == "CTC":
        assert model.invoke(silence(7), "audio/wav").status == 200 and len(model.calls) > 3
    else:
        assert "SAGESERVE_MAX_INPUT_TOKENS" in model.refusal(silence(7), "audio/wav")


def test_a_scripts_image_pipeline_opens_no_path(tmp_path):
    torch.manual_seed(0)
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1])
    transformers.ResNetForImageClassification(config).save_pretrained(tmp_path)
    transformers.ConvNextImageProcessor(size={"shortest_edge": 32}).save_pretrained(tmp_path)
    (file := tmp_path / "a.png").write_bytes(hub.saved(hub.picture()))
    classify = transformers.pipeline("image-classification", str(tmp_path))
    wanted, path = classify(hub.picture()), str(file)
    loads = {"model_fn": lambda _: classify}
    predicts = {"predict_fn": lambda data, model: model(data["inputs"])}
    for hooks in (loads, loads | predicts):
        model = Served(None, tmp_path, script(**hooks))
        for body in ({"inputs": path}, {"inputs": [path], "parameters": {}}, path, [path]):
            assert "SAGESERVE_ALLOW_URLS" in model.refusal(body)
        assert model.invoke({"images": path}).status == 400
        assert_same(model.ask(base64.b64encode(file.read_bytes()).decode()), wanted)
        assert_same(Served(None, tmp_path, script(**hooks), allow_urls=True).ask(path), wanted)

    def predict_fn(data, model):  # This closure does not give the pipeline away.
        return next(pipelines)(data["inputs"])

    pipelines = itertools.repeat(classify)
    predicting = {"predict_fn": predict_fn}
    for hidden in (
        predicting | {"model_fn": lambda _: {"classify": classify}},
        predicting | {"model_fn": lambda _: types.SimpleNamespace(steps=[classify])},
        predicting | {"model_fn": lambda _: None, "classify": classify},
        {"model_fn": lambda _: lambda inputs: classify(inputs)},
    ):
        for toolkit, allow_urls in itertools.product(("pytorch", "huggingface"), (False, True)):
            hooks = script(**hidden)
            executor, _ = executor_for(hooks, tmp_path, toolkit=toolkit, allow_urls=allow_urls)
            body = json.dumps({"inputs": path}).encode()
            ((_, reply),) = executor.run([request(body, "application/json")])
            assert reply.status == (200 if allow_urls else 400)
            assert allow_urls or b"SAGESERVE_ALLOW_URLS" in reply.body

    thin = hub.saved(Image.new("RGB", (1, 500_000)))
    assert "at the model's scale" in Served(None, tmp_path).refusal(thin, "image/png")


# Blame.


def test_a_model_that_fails_its_trial_is_not_loaded(monkeypatch):
    def forward(self, *_, **__):
        raise ValueError("the weights are melted")

    monkeypatch.setattr(transformers.BertForSequenceClassification, "forward", forward)
    with pytest.raises(ModelError, match=r"trial input .* the weights are melted"):
        Served(CLASSIFY)


def test_the_trial_fits_a_model_whose_processor_does_not_resize(tmp_path):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 48}
    transformers.ViTForImageClassification(transformers.ViTConfig(**sizes)).save_pretrained(
        tmp_path
    )
    transformers.ViTImageProcessor(do_resize=False).save_pretrained(tmp_path)
    assert (
        Served(None, tmp_path).invoke(hub.saved(Image.new("RGB", (48, 48))), "image/png").json()[0]
    )


def test_a_model_that_refuses_its_own_example_is_not_loaded(tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_tasks.save("fill-mask", tmp_path))
    tokenizer.add_special_tokens({"mask_token": "<new>"})
    tokenizer.save_pretrained(tmp_path)
    with pytest.raises(ModelError, match="no embedding for <new>"):
        Served("fill-mask", tmp_path)


def test_a_tokenizer_with_ids_beyond_the_embedding(tmp_path, caplog):
    folder = tiny_tasks.save(CLASSIFY, tmp_path, vocab_size=30_000)
    with pytest.raises(ModelError, match=r"30522 tokens, .* only 30000"):
        Served(CLASSIFY, folder)
    model = Served(None, folder, script(model_fn=lambda at: transformers.pipeline(CLASSIFY, at)))
    assert [model.invoke({"inputs": text}).status for text in ("good", "aア")] == [200, 500]
    assert "Traceback" in caplog.records[-1].exception


def test_a_special_token_beyond_the_embedding_fails_only_a_text_that_has_it(tmp_path):
    folder = tiny_tasks.save(CLASSIFY, tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["<image>"], special_tokens=True)
    tokenizer.save_pretrained(folder)
    assert "no embedding for <image>" in Served(CLASSIFY, folder).refusal({"inputs": "a <image>"})


@pytest.mark.parametrize("task", [CLASSIFY, SUMMARIZE])
def test_a_failure_after_the_checks_is_ours(task, caplog):
    model = Served(task)
    norm = next(each for each in model.pipeline.model.modules() if "Norm" in type(each).__name__)
    norm.weight.data = torch.ones(3)  # Only the libraries' own code then fails.
    assert model.invoke({"inputs": ["a", "b"]}).status == 500
    assert re.search(r"Traceback.*modeling_", caplog.records[-1].exception, re.DOTALL)
