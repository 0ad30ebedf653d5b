"""LangChain's SageMaker classes, which call through boto3, and its OpenAI class."""

import json
from importlib.resources import files

import openai
import pytest
from langchain_community.cross_encoders import SagemakerEndpointCrossEncoder
from langchain_community.embeddings import SagemakerEndpointEmbeddings
from langchain_community.embeddings.sagemaker_endpoint import EmbeddingsContentHandler
from langchain_openai import OpenAIEmbeddings
from support.pretrained import assert_same
from support.search import DOCUMENTS, QUERY, TOO_LONG, base_url

ENDPOINT = {"endpoint_name": "local", "region_name": "us-east-1"}


class Handler(EmbeddingsContentHandler):
    content_type = accepts = "application/json"

    def transform_input(self, texts, model_kwargs):
        return json.dumps({"inputs": texts, **model_kwargs}).encode()

    def transform_output(self, output):
        return json.load(output)


def test_sagemaker_embeddings(embedder, library):
    client = SagemakerEndpointEmbeddings(**ENDPOINT, content_handler=Handler())
    assert_same(client.embed_documents(DOCUMENTS, chunk_size=3), library.encode(DOCUMENTS))
    assert_same(client.embed_query(QUERY), library.encode(QUERY))


def test_model_kwargs_may_be_teis_keys(embedder, library):
    keys = {"dimensions": 32, "normalize": True, "truncate": True, "prompt_name": "query"}
    client = SagemakerEndpointEmbeddings(**ENDPOINT, content_handler=Handler(), model_kwargs=keys)
    wanted = library.encode(QUERY, truncate_dim=32, normalize_embeddings=True, prompt_name="query")
    assert_same(client.embed_query(QUERY), wanted)


def test_the_cross_encoders_scores_are_the_librarys(reranker, library):
    documents = [DOCUMENTS[0], TOO_LONG, DOCUMENTS[2]]
    scores = SagemakerEndpointCrossEncoder(**ENDPOINT).score([(QUERY, each) for each in documents])
    assert_same(scores, library.predict(QUERY, documents))


def test_openai_embeddings_of_texts(embedder, library):
    client = OpenAIEmbeddings(
        base_url=base_url(embedder), api_key="unused", check_embedding_ctx_length=False
    )
    assert_same(client.embed_documents(DOCUMENTS), library.encode(DOCUMENTS))
    assert_same(client.embed_query(QUERY), library.encode(QUERY))


def test_the_token_ids_of_openais_models_are_refused_with_the_way_out(embedder, monkeypatch):
    # LiteLLM brings the vocabulary that tiktoken would otherwise download.
    vocabularies = files("litellm") / "litellm_core_utils/tokenizers"
    monkeypatch.setenv("TIKTOKEN_CACHE_DIR", str(vocabularies))
    client = OpenAIEmbeddings(base_url=base_url(embedder), api_key="unused")
    # Each id of this text is also one of the model's, so only the framing tells them apart.
    with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length"):
        client.embed_query("How many people live in the city?")
