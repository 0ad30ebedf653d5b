"""The guide to search, from its first block of Python to its last."""

from support.guides import MockSageMaker, shown_output, with_real_ports
from support.mock_server import mock_server, point_aws_at
from support.pages import blocks
from support.pretrained import assert_same

BLOCKS = blocks("docs/guides/search.md")


def test_the_guide_finds_the_document_that_it_shows(servers, library, monkeypatch, capsys):
    code = with_real_ports(BLOCKS, servers)
    aws, names = MockSageMaker(servers), {}
    with mock_server(aws.answer, "application/json") as url:
        point_aws_at(url, monkeypatch)
        exec(code, names)

    assert capsys.readouterr().out.splitlines() == shown_output(code)
    query, vectors = names["query"], library.encode(names["documents"])
    assert_same(names["vectors"].tolist(), vectors)
    assert_same(names["similarities"].tolist(), vectors @ library.encode(query))
    assert_same(names["scores"], library.predict(query, names["candidates"]))
    assert aws.endpoints == {}
