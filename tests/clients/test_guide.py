"""The guide to search, from its first block of Python to its last."""

import json
import re

from support.mock_server import mock_server, point_aws_at
from support.pages import blocks, can_run
from support.pretrained import assert_same

BLOCKS = blocks("docs/search.md")


class MockSageMaker:
    """Keeps what was created, and passes each invocation to the server of its endpoint's model."""

    def __init__(self, servers):
        self._servers = servers
        self._hub_ids, self._model_names, self.endpoints = {}, {}, {}

    def answer(self, request):
        if invoked := re.fullmatch(r"/endpoints/(\w+)/invocations", request.path):
            server = self.endpoints[invoked[1]]
            reply = server.request("POST", request.path, request.body, dict(request.headers))
            return reply.status, reply.body
        body = json.loads(request.body)
        match request.headers["X-Amz-Target"].removeprefix("SageMaker."):
            case "CreateModel":
                variables = body["PrimaryContainer"]["Environment"]
                self._hub_ids[body["ModelName"]] = variables["HF_MODEL_ID"]
            case "CreateEndpointConfig":
                (variant,) = body["ProductionVariants"]
                self._model_names[body["EndpointConfigName"]] = variant["ModelName"]
            case "CreateEndpoint":
                hub_id = self._hub_ids[self._model_names[body["EndpointConfigName"]]]
                self.endpoints[body["EndpointName"]] = self._servers[hub_id]
            case "DeleteEndpoint":
                del self.endpoints[body["EndpointName"]]
        return 200, b'{"EndpointStatus": "InService"}'


def with_real_ports(code, servers):
    """The page's commands must be those that started the shared servers, but for the port."""
    commands = [line for block in BLOCKS for line, _ in block.commands if can_run(line)]
    ports = dict(re.fullmatch(r"sageserve serve (\S+) --port (\d+)", c).groups() for c in commands)
    assert ports.keys() == servers.keys()
    for hub_id, port in ports.items():
        code = code.replace(f":{port}/", f":{servers[hub_id].ready().port}/")
    return code


def test_the_guide_finds_the_document_that_it_shows(servers, library, monkeypatch, capsys):
    code = "\n".join(block.text for block in BLOCKS if block.language == "python")
    aws, names = MockSageMaker(servers), {}
    with mock_server(aws.answer, "application/json") as url:
        point_aws_at(url, monkeypatch)
        exec(with_real_ports(code, servers), names)

    shown = re.findall(r"(?m)^print\(.*\)  # (.*)", code)
    assert shown
    assert capsys.readouterr().out.splitlines() == shown
    query, vectors = names["query"], library.encode(names["documents"])
    assert_same(names["vectors"].tolist(), vectors)
    assert_same(names["similarities"].tolist(), vectors @ library.encode(query))
    assert_same(names["scores"], library.predict(query, names["candidates"]))
    assert aws.endpoints == {}
