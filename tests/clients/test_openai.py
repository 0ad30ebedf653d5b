"""The OpenAI SDK."""

import openai
import pytest
from support.pretrained import assert_same
from support.search import DOCUMENTS, EMBEDDER, QUERY, QUEUE_SIZE, TOO_LONG, base_url
from support.server import answer, until


def connect(server):
    return openai.OpenAI(base_url=base_url(server), api_key="unused", max_retries=0, timeout=60)


@pytest.fixture
def client(embedder):
    with connect(embedder) as client:
        yield client


def vectors(reply):
    assert [each.index for each in reply.data] == list(range(len(reply.data)))
    return [each.embedding for each in reply.data]


def test_by_default_the_vectors_travel_as_base64(client, library):
    raw = client.embeddings.with_raw_response.create(model="any", input=DOCUMENTS)
    assert {type(each["embedding"]) for each in raw.http_response.json()["data"]} == {str}
    assert_same(vectors(raw.parse()), library.encode(DOCUMENTS))


def test_floats_fit_the_sdks_schema(client, library):
    raw = client.embeddings.with_raw_response.create(
        model="any", input=DOCUMENTS, encoding_format="float", user="kim"
    )
    # The SDK itself builds its reply without validating it.
    reply = openai.types.CreateEmbeddingResponse.model_validate(raw.http_response.json())
    assert reply.model == "any"
    assert_same(vectors(reply), library.encode(DOCUMENTS))


def test_a_lone_text_gets_a_list_of_one(client, library):
    assert_same(vectors(client.embeddings.create(model="", input=QUERY)), library.encode([QUERY]))


def test_shortened_vectors_have_unit_length(client, library):
    reply = client.embeddings.create(model="any", input=DOCUMENTS, dimensions=32)
    wanted = library.encode(DOCUMENTS, truncate_dim=32, normalize_embeddings=True)
    assert_same(vectors(reply), wanted)


def test_a_long_text_is_cut_and_usage_counts_what_was_read(client, library):
    texts = [QUERY, TOO_LONG]
    reply = client.embeddings.create(model="any", input=texts)
    assert_same(vectors(reply), library.encode(texts))
    assert reply.usage.prompt_tokens == reply.usage.total_tokens == library.count_tokens(texts)


def test_the_list_of_models_has_the_hub_id(client):
    (model,) = client.models.list()
    assert openai.types.Model.model_validate(model.to_dict()).id == EMBEDDER


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"input": []}, "input"),
        ({"input": QUERY, "dimensions": 385}, "384"),
        ({"input": QUERY, "encoding_format": "int8"}, "encoding_format"),
        ({"input": QUERY, "extra_body": {"dimension": 32}}, "dimension"),
    ],
)
def test_a_bad_request_is_a_typed_error_that_names_its_cause(client, options, named):
    with pytest.raises(openai.BadRequestError) as raised:
        client.embeddings.create(model="any", **options)
    assert raised.value.type == "invalid_request_error"
    assert named in raised.value.body["message"]


def test_a_reranker_has_no_embeddings(reranker):
    with connect(reranker) as client, pytest.raises(openai.NotFoundError) as raised:
        client.embeddings.create(model="any", input=QUERY)
    assert raised.value.body.keys() == {"message", "type", "param", "code"}


def test_a_full_queue_is_a_rate_limit(client, embedder):
    calls = []

    def fill():
        calls.append(embedder.send({"input": QUERY}, path="/v1/embeddings"))
        return embedder.metric("sageserve_queue_depth") == QUEUE_SIZE

    fork_server = next(each for each in embedder.children() if "forkserver" in str(each.cmdline()))
    (worker,) = fork_server.children()
    worker.suspend()
    try:
        until(fill, 10)
        with pytest.raises(openai.RateLimitError):
            client.embeddings.create(model="any", input=QUERY)
    finally:
        worker.resume()
        statuses = [answer(call).status for call in calls]
    assert statuses.count(200) >= QUEUE_SIZE
