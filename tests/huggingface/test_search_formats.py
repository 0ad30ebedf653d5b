"""The formats for embeddings and reranking, against sentence-transformers' own answers."""

import base64
import functools
import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from support import pretrained as hub
from support import tiny_tasks
from support.defaults import JSON_LINES
from support.pretrained import TEXTS, assert_same
from support.tiny_tasks import POSITIONS, Served

from sageserve.errors import ModelError

library = pytest.importorskip("sentence_transformers")

QUERY = "Who liked the city?"
LONG = "The first words differ, " + "and it goes on " * 80 + "until the end."
PASSAGES = [*TEXTS, "", LONG]
PAIRS = [[QUERY, passage] for passage in PASSAGES] + [[LONG, "Short."], [LONG, LONG + " More."]]
ONE_LABEL = {"id2label": {0: "LABEL_0"}, "label2id": {"LABEL_0": 0}}


@pytest.fixture(scope="module")
def embedder():
    return Served("sentence-similarity", hub.downloaded(hub.SENTENCES))


@functools.cache
def sentences():
    return library.SentenceTransformer(str(hub.downloaded(hub.SENTENCES)))


@pytest.fixture(scope="module")
def ranker_folder(tmp_path_factory):
    folder = tiny_tasks.save("text-classification", tmp_path_factory.mktemp("ranker"), **ONE_LABEL)
    (folder / "model-config.yaml").unlink()
    return folder


@pytest.fixture(scope="module")
def ranker(ranker_folder):
    return Served(None, ranker_folder)


@pytest.fixture(scope="module")
def logits(ranker_folder):
    encoder = library.CrossEncoder(str(ranker_folder))
    return encoder.predict(PAIRS[: len(PASSAGES)], activation_fn=torch.nn.Identity())


def reply_to(model, body):
    answer = model.invoke(body)
    assert answer.status == 200, answer.body
    return answer.json()


def vectors(reply):
    return [each["embedding"] for each in reply["data"]]


def test_embeddings_in_openais_format(embedder):
    reply = reply_to(embedder, {"input": PASSAGES, "model": "any", "user": "u", "dimensions": None})
    assert_same(vectors(reply), sentences().encode(PASSAGES))
    assert [each["index"] for each in reply["data"]] == list(range(len(PASSAGES)))
    ids = sentences().tokenizer(PASSAGES, truncation=True, max_length=256)["input_ids"]
    tokens = sum(map(len, ids))
    assert reply["usage"] == {"prompt_tokens": tokens, "total_tokens": tokens}
    assert (reply["object"], reply["model"]) == ("list", "any")
    assert (embedder.usage.input_tokens, embedder.usage.cut_inputs) == (tokens, 1)
    assert_same(vectors(reply_to(embedder, {"input": ids})), vectors(reply))
    assert_same(vectors(reply_to(embedder, {"input": ids[0]})), vectors(reply)[:1])

    body = {"input": TEXTS[0], "encoding_format": "base64", "dimensions": 8}
    (packed,) = vectors(reply_to(embedder, body))
    wanted = sentences().encode(TEXTS[0], truncate_dim=8, normalize_embeddings=True)
    assert_same(np.frombuffer(base64.b64decode(packed), "<f4").tolist(), wanted)


def test_each_line_has_its_own_format_and_usage(embedder):
    lines = [{"input": "a"}, {"inputs": "a"}, {"input": ["a", "a b"]}]
    answer = embedder.invoke("\n".join(map(json.dumps, lines)), JSON_LINES)
    first, second, third = answer.json()
    assert_same(vectors(first), [second])
    assert [each["usage"]["total_tokens"] for each in (first, third)] == [3, 7]


def test_teis_keys(embedder):
    def embed(**keys):
        return reply_to(embedder, {"inputs": LONG, **keys})

    whole = sentences().encode(LONG)
    assert_same(embed(normalize=True, truncate=True, prompt_name="query"), whole)
    assert_same(embed(dimensions=4), whole[:4] / np.linalg.norm(whole[:4]))
    pooled = sentences().encode(LONG, output_value="token_embeddings").mean(0)
    assert_same(embed(normalize=False), pooled)
    assert_same(embed(normalize=False, dimensions=4), pooled[:4])
    ending = sentences().tokenizer.decode(sentences().tokenizer(LONG)["input_ids"][-255:-1])
    assert_same(embed(truncation_direction="Left"), sentences().encode(ending))
    assert_same(embed(), whole)


def test_a_setting_gives_teis_shape(embedder):
    nesting = Served(None, hub.downloaded(hub.SENTENCES), nest_embeddings=True)
    assert nesting.ask("a") == nesting.ask(["a"]) == [embedder.ask("a")]


@pytest.mark.parametrize(
    ("body", "named"),
    [
        ({"input": []}, "must be a list"),
        ({"input": [], "inputs": None}, "must be a list"),
        ({"input": ["a", {"text": "b"}]}, "not a text"),
        ({"input": "a", "dimensions": 385}, "only 384"),
        ({"input": "a", "dimensions": 0}, "dimensions is 0"),
        ({"input": "a", "dimension": 8}, "Did you mean dimensions"),
        ({"input": "a", "encoding_format": "int8"}, "float, base64"),
        ({"input": "a", "prompt_name": "passage"}, "prompt_name"),
        ({"input": "a \ud83d"}, "half of a character"),
        ({"input": [9906, 1917]}, "check_embedding_ctx_length"),
        ({"input": [101, 99_999, 102]}, "check_embedding_ctx_length"),
        ({"input": [101, -1, 102]}, "check_embedding_ctx_length"),
        ({"input": [101, *[5] * 300, 102]}, "302 tokens"),
        ({"input": ["a", LONG], "truncate": False}, "Input 2: The input has 331 tokens"),
        ({"inputs": "a", "truncate": False, "truncation": True}, "contradict"),
        ({"query": "a", "texts": ["b"]}, "cannot rerank"),
    ],
)
def test_a_bad_embeddings_request_is_refused_before_the_model_runs(embedder, body, named):
    assert named in embedder.refusal(body)


def test_reranking_in_teis_format(ranker, logits):
    order = np.argsort(-logits).tolist()
    scores = 1 / (1 + np.exp(-logits))
    body = {"query": QUERY, "texts": PASSAGES}
    assert_same(reply_to(ranker, body), [{"index": i, "score": scores[i]} for i in order])
    assert ranker.usage.cut_inputs == 2
    assert_same(
        reply_to(ranker, body | {"raw_scores": True, "return_text": True, "top_n": 2}),
        [{"index": i, "score": logits[i], "text": PASSAGES[i]} for i in order[:2]],
    )


def test_reranking_in_coheres_format(ranker, logits):
    documents = [{"text": PASSAGES[0], "title": "Unread"}, *PASSAGES[1:]]
    reply = reply_to(ranker, {"query": QUERY, "documents": documents, "top_n": 99, "model": "m"})
    scores = 1 / (1 + np.exp(-logits))
    wanted = [
        {"index": i, "relevance_score": scores[i], "document": {"text": PASSAGES[i]}}
        for i in np.argsort(-logits).tolist()
    ]
    assert_same(reply["results"], wanted)
    batch = ranker.pipeline.tokenizer([QUERY] * len(PASSAGES), PASSAGES, truncation=True)
    assert (reply["model"], reply["usage"]["total_tokens"]) == ("m", sum(map(len, batch.input_ids)))
    body = {"query": QUERY, "documents": PASSAGES, "top_n": 1, "return_documents": False}
    assert list(*reply_to(ranker, body)["results"]) == ["index", "relevance_score"]


@pytest.mark.parametrize(
    "options",
    [
        None,
        {"activation_fn": torch.nn.Tanh(), "max_length": 21},
        {"prompts": {"query": "Find: "}, "default_prompt_name": "query"},
    ],
)
def test_langchains_scores_are_those_of_a_saved_cross_encoder(ranker_folder, tmp_path, options):
    if options:
        library.CrossEncoder(str(ranker_folder), **options).save(str(tmp_path))
    folder = tmp_path if options else ranker_folder
    reply = reply_to(Served("text-ranking", folder), {"text_pairs": PAIRS})
    assert_same(reply, {"scores": library.CrossEncoder(str(folder)).predict(PAIRS)})


def test_an_activation_in_the_config_is_followed_or_named(tmp_path):
    def served(name):
        keys = {"sbert_ce_default_activation_function": name, **ONE_LABEL}
        return Served(None, tiny_tasks.save("text-classification", tmp_path, **keys))

    reply = reply_to(served("torch.nn.modules.linear.Identity"), {"text_pairs": PAIRS})
    assert_same(reply["scores"], library.CrossEncoder(str(tmp_path)).predict(PAIRS))
    unknown = served("own.Squash")
    assert "own.Squash" in unknown.refusal({"text_pairs": PAIRS})
    assert list(unknown.executor.backend.capabilities.routes) == ["/invocations"]
    assert len(unknown.ask("It is still a classifier.")) == 1


def test_the_toolkits_requests_to_a_reranker_are_as_ever(ranker, ranker_folder):
    classify = transformers.pipeline("text-classification", str(ranker_folder))
    assert_same(ranker.ask([QUERY, TEXTS[0]]), classify([QUERY, TEXTS[0]]))
    pair = {"text": QUERY, "text_pair": TEXTS[0]}
    assert_same(reply_to(ranker, pair | {"query": "Only a note."}), classify(pair))
    assert f"at most {POSITIONS}" in ranker.refusal({"text": QUERY, "text_pair": LONG})


@pytest.mark.parametrize(
    ("body", "named"),
    [
        ({"query": "a"}, '"texts" or "documents"'),
        ({"query": "a", "texts": ["b"], "documents": ["b"]}, '"texts" or "documents"'),
        ({"query": "a", "text": ["b", "c"]}, '"texts" or "documents"'),
        ({"query": "a", "texts": [LONG], "truncation": False, "text": None}, "at most 64"),
        ({"inputs": [["a", "b"]]}, "text_pairs"),
        ({"texts": ["b"]}, "query is None"),
        ({"query": "a", "texts": []}, "must be a list"),
        ({"query": "a", "texts": "b"}, "must be a list"),
        ({"query": "a", "documents": [{"title": "b"}]}, 'with a "text"'),
        ({"query": "a", "documents": ["b"], "top_n": 0}, "top_n is 0"),
        ({"query": "a", "documents": ["b"], "rank_fields": ["title"]}, "only a document's text"),
        ({"query": "a", "documents": ["b"], "top_k": 1}, "Did you mean top_n"),
        ({"query": "a", "texts": ["b", LONG], "truncate": False}, "Pair 2: The input has 333"),
        ({"text_pairs": ["a", "b"]}, "in each pair"),
        ({"input": "a"}, "loaded for text-classification"),
    ],
)
def test_a_bad_rerank_request_is_refused_before_the_model_runs(ranker, body, named):
    assert named in ranker.refusal(body)


def test_a_blank_query_is_not_read_for_every_passage(ranker_folder):
    model = Served(None, ranker_folder, max_request_size=100_000)
    body = {"query": "a" + " " * 30_000, "texts": ["b"] * 10_000}
    assert model.refusal(body).startswith("Pair 4: A text with hardly a token")


def test_a_reranker_with_relative_positions_is_cut_as_the_library_cuts_it(ranker_folder, tmp_path):
    torch.manual_seed(0)
    sizes = dict.fromkeys(("hidden_size", "intermediate_size", "pooler_hidden_size"), 16)
    sizes |= {"num_hidden_layers": 1, "num_attention_heads": 2, "max_position_embeddings": 32}
    relative = {"position_biased_input": False, "relative_attention": True, "vocab_size": 30522}
    config = transformers.DebertaV2Config(**sizes, **relative, **ONE_LABEL, initializer_range=0.3)
    transformers.DebertaV2ForSequenceClassification(config).save_pretrained(tmp_path)
    transformers.AutoTokenizer.from_pretrained(ranker_folder).save_pretrained(tmp_path)
    reply = reply_to(Served(None, tmp_path), {"text_pairs": PAIRS})
    assert_same(reply["scores"], library.CrossEncoder(str(tmp_path)).predict(PAIRS))


def test_a_cut_at_a_settings_length_must_be_asked_for(ranker_folder):
    model = Served(None, ranker_folder, max_input_tokens=20)
    body = {"query": QUERY, "texts": [LONG], "raw_scores": True}
    assert "SAGESERVE_MAX_INPUT_TOKENS" in model.refusal(body)
    encoder = library.CrossEncoder(str(ranker_folder), max_length=20)
    wanted = encoder.predict([[QUERY, LONG]], activation_fn=torch.nn.Identity())
    assert_same(reply_to(model, body | {"truncate": True}), [{"index": 0, "score": wanted[0]}])


@pytest.mark.parametrize(
    ("task", "named"), [("text-ranking", "one label"), ("sentence-similarity", "modules.json")]
)
def test_a_task_from_the_hubs_tags_needs_its_kind_of_model(task, named):
    with pytest.raises(ModelError, match=named):
        Served(task, tiny_tasks.saved("text-classification"))


def test_hooks_see_the_body_as_it_was_sent(ranker_folder):
    body = {"query": QUERY, "documents": TEXTS[:2], "top_n": 1}
    echo = Served(None, ranker_folder, SimpleNamespace(predict_fn=lambda data, model: data))
    assert reply_to(echo, body) == body
    count = SimpleNamespace(output_fn=lambda reply, accept: str(len(reply["results"])))
    shaped = Served(None, ranker_folder, count)
    assert reply_to(shaped, body) == 1
    for model in (echo, shaped):
        assert list(model.executor.backend.capabilities.routes) == ["/invocations"]
