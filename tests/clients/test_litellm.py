"""LiteLLM, through each of its providers that fits."""

import litellm
import pytest
import torch
from support.pretrained import assert_same
from support.search import DOCUMENTS, QUERY, base_url

# Each provider, with what it needs after /v1 in its `api_base`.
RERANKERS = {"hosted_vllm": "", "cohere": "/rerank", "jina_ai": "", "huggingface": ""}


def embed(server, provider, texts, **options):
    if not provider.startswith("sagemaker"):
        options |= {"api_base": base_url(server), "api_key": "unused"}
    return litellm.embedding(f"{provider}/any", texts, **options)


def vectors(reply):
    return [each["embedding"] for each in reply.data]


def rerank(server, provider, documents=DOCUMENTS, **options):
    api_base = base_url(server) + RERANKERS[provider]
    return litellm.rerank(
        f"{provider}/any", QUERY, documents, api_base=api_base, api_key="unused", **options
    )


@pytest.fixture(scope="session", autouse=True)
def without_the_hub():
    """LiteLLM asks the Hub about each `huggingface/` model, and has no setting against that."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(litellm.utils, "_get_max_position_embeddings", lambda model_name: None)
        yield


@pytest.fixture(scope="module")
def ranking(library):
    scores = library.predict(QUERY, DOCUMENTS, activation_fn=torch.nn.Sigmoid())
    return [{"index": at, "relevance_score": scores[at]} for at in (-scores).argsort()]


@pytest.mark.parametrize("provider", ["openai", "hosted_vllm", "sagemaker/openai"])
def test_embeddings_in_openais_format(embedder, library, provider):
    reply = embed(embedder, provider, DOCUMENTS)
    assert_same(vectors(reply), library.encode(DOCUMENTS))
    assert reply.usage.prompt_tokens == library.count_tokens(DOCUMENTS)


def test_dimensions_reach_a_sagemaker_endpoint(embedder, library):
    reply = embed(embedder, "sagemaker/openai", QUERY, dimensions=32)
    assert_same(vectors(reply), library.encode([QUERY], truncate_dim=32, normalize_embeddings=True))


def test_embeddings_in_teis_format(embedder, library):
    assert_same(vectors(embed(embedder, "sagemaker", DOCUMENTS)), library.encode(DOCUMENTS))


def test_with_nested_embeddings_a_lone_text_is_one_vector(embedder, library):
    assert_same(vectors(embed(embedder, "sagemaker", QUERY)), library.encode([QUERY]))


@pytest.mark.parametrize("provider", RERANKERS)
def test_every_document_is_ranked(reranker, ranking, provider):
    assert_same(rerank(reranker, provider, return_documents=False).results, ranking)


@pytest.mark.parametrize("provider", RERANKERS)
def test_the_best_documents_come_with_their_texts(reranker, ranking, provider):
    wanted = [each | {"document": {"text": DOCUMENTS[each["index"]]}} for each in ranking[:2]]
    assert_same(rerank(reranker, provider, top_n=2, return_documents=True).results, wanted)


def test_documents_may_be_objects(reranker, ranking):
    documents = [{"text": text} for text in DOCUMENTS]
    assert_same(rerank(reranker, "cohere", documents, return_documents=False).results, ranking)


def test_an_option_that_would_be_ignored_is_a_typed_error(reranker):
    with pytest.raises(litellm.BadRequestError, match="rank_fields"):
        rerank(reranker, "hosted_vllm", rank_fields=["title"])
