import random

import pytest
from support.defaults import CSV, JSON, NPY, bound, for_script, request

from sageserve.config.media_types import READABLE, WRITABLE, negotiate
from sageserve.errors import BadRequest, NotAcceptable, UnsupportedMediaType


@pytest.mark.parametrize(
    "header",
    ["Application/JSON", " application/json ; Charset=UTF-8", "application/vnd.api+json"],
)
def test_content_type_in_any_case_and_with_parameters(header):
    assert for_script(b"[1]", header).tolist() == [1]


@pytest.mark.parametrize("header", [None, "", "text/plain", "*/*", "application/octet-stream"])
def test_unknown_content_type_lists_the_known_ones(header):
    with pytest.raises(UnsupportedMediaType, match=r"text/csv.*input_fn"):
        for_script(b"[1]", header)


@pytest.mark.parametrize("content_type", READABLE)
@pytest.mark.parametrize("body", [b"", "", b" \r\n", b"\xff\x80garbage" * 3])
def test_empty_or_garbage_body_is_a_bad_request(content_type, body):
    with pytest.raises(BadRequest):
        for_script(body, content_type)


@pytest.mark.parametrize(
    ("accept", "default", "expected"),
    [
        ("TEXT/CSV; charset=utf-8", JSON, CSV),
        ("text/html, application/x-npy, application/json", JSON, NPY),
        ("application/json;q=0.5, text/csv;q=0.9", JSON, CSV),
        ("text/*", JSON, CSV),
        ("application/*", CSV, JSON),
        ("application/*", NPY, NPY),
        ("*/*, text/csv", JSON, CSV),
        ("text/html, *; q=.2", CSV, CSV),
        ("application/json;q=0, */*", JSON, CSV),
        ("text/csv;q=high", JSON, CSV),
        ('text/html;note="a,text/csv,b", application/x-npy', JSON, NPY),
        ("*/*;q=0.1", "text/plain", JSON),
        (" ", "text/csv; charset=utf-8", CSV),
    ],
)
def test_accept(accept, default, expected):
    assert bound(None, default_accept=default).write([1], accept)[1] == expected


@pytest.mark.parametrize("accept", ["text/html", "image/*", "text/csv;q=0", "*/*;q=0.0", ",;"])
def test_unknown_accept_is_refused_before_the_model_runs(accept):
    with pytest.raises(NotAcceptable, match=r"text/csv.*output_fn"):
        bound(None).check_accept(request(b"", accept=accept))


def test_highest_quality_wins_in_any_order():
    rng = random.Random(0)
    for _ in range(200):
        names = rng.sample(list(WRITABLE), 4)
        qualities = dict(zip(names, rng.sample(range(1, 100), 4), strict=True))
        accept = ", ".join(f"{name};q={quality / 100}" for name, quality in qualities.items())
        assert negotiate(accept, JSON).name == max(qualities, key=qualities.get)
