"""Requests of the kinds that scripts/fuzz_requests.py has found to get no clear refusal."""

import math
import sys
import types

import pytest
import transformers
from support import language_models as lm
from support import tiny_models
from support.tiny_tasks import Served

from sageserve.backends.huggingface.media import refuse_locations, takes_media
from sageserve.errors import BadRequest


def nested(depth, value):
    for _ in range(depth):
        value = [value]
    return value


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return Served("text-generation", lm.save(lm.model(), tmp_path_factory.mktemp("llama")))


def test_an_empty_text_with_no_token_is_refused_before_an_encoder(tmp_path):
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "decoder_start_token_id": 0}
    config = transformers.T5Config(vocab_size=len(lm.tokenizer()), **sizes)
    folder = lm.save(transformers.T5ForConditionalGeneration(config), tmp_path)
    assert "The text is empty" in Served("summarization", folder).refusal({"inputs": ""})


def test_a_label_that_json_cannot_repeat_is_refused(tmp_path):
    model = Served("zero-shot-classification", tiny_models.save(tiny_models.bert(), tmp_path))
    assert "candidate_labels" in model.refusal({"inputs": "a", "candidate_labels": ["a", math.nan]})


def test_contradicting_names_for_truncation_are_refused(tmp_path):
    model = Served("text-ranking", tiny_models.save(tiny_models.bert(num_labels=1), tmp_path))
    body = {"query": "a", "texts": ["day"], "truncate": True}
    assert "contradict" in model.refusal(body | {"truncation": False})
    assert model.invoke(body | {"truncation": True}).status == 200


def test_half_of_a_character_in_a_chat_under_inputs_is_named(llama):
    assert "half of a character" in llama.refusal({"inputs": [lm.user("\ud800")]})


@pytest.mark.parametrize(
    ("task", "head", "body"),
    [
        (
            "question-answering",
            "QuestionAnswering",
            {"question": "a", "context": "a " * 40_000 + "\ud800"},
        ),
        (
            "token-classification",
            "TokenClassification",
            {"inputs": ["\ud800"], "is_split_into_words": True},
        ),
    ],
    ids=["late in a context", "in a word"],
)
def test_half_of_a_character_is_refused_before_the_model_runs(task, head, body, tmp_path):
    folder = tiny_models.save(tiny_models.bert(getattr(transformers, f"BertFor{head}")), tmp_path)
    assert "half of a character" in Served(task, folder).refusal(body)


def test_deep_nesting_is_refused_by_that_name(llama, tmp_path):
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1])
    transformers.ResNetForImageClassification(config).save_pretrained(tmp_path)
    transformers.ConvNextImageProcessor(size={"shortest_edge": 32}).save_pretrained(tmp_path)
    depth = sys.getrecursionlimit() * 7 // 10  # A library of an earlier test may have raised it.
    message = Served("image-classification", tmp_path).refusal({"inputs": nested(depth, 1)})
    assert "nested too deeply" in message
    for body in ({"prompt": nested(9999, "a")}, {"inputs": "a", "top_k": nested(99_999, 1)}):
        (failure,) = llama.executor.backend.predict([body])
        assert isinstance(failure.error, BadRequest)


def test_a_url_is_found_at_any_depth():
    with pytest.raises(BadRequest, match="SAGESERVE_ALLOW_URLS"):
        refuse_locations({"text": "a", "image": nested(5000, "http://127.0.0.1/a.png")})


@pytest.mark.parametrize("search", [{"do_sample": False}, {"num_beams": 2, "seed": 1}])
@pytest.mark.parametrize(
    "settings",
    [
        {"suppress_tokens": list(range(len(lm.tokenizer()) + 3))},
        {"exponential_decay_length_penalty": [0, 2], "min_new_tokens": 130},
    ],
    ids=["forbidding", "overflowing"],
)
def test_settings_that_leave_no_token_to_choose_are_the_callers_fault(llama, settings, search):
    answer = llama.invoke({"inputs": "a", "max_new_tokens": 140, **settings, **search})
    assert answer.status == 400 and "forbid every token" in answer.message


def test_a_tokenizer_is_no_processor_of_media():
    assert not takes_media(types.SimpleNamespace(processor=lm.tokenizer()))
    assert takes_media(types.SimpleNamespace(processor=transformers.ConvNextImageProcessor()))
