"""What a guide needs to run from its first block of Python to its last."""

import json
import re


class MockSageMaker:
    """Keeps what was created, and passes each invocation to the server of its endpoint's model."""

    def __init__(self, servers):
        self._servers = servers
        self._hub_ids, self._model_names, self.endpoints = {}, {}, {}

    def answer(self, request):
        if invoked := re.fullmatch(
            r"/endpoints/(\w+)/invocations(-response-stream)?", request.path
        ):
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


def with_real_ports(blocks, servers):
    """Join a page's Python. Its commands must be those that started the servers, but for ports."""
    code = "\n".join(block.text for block in blocks if block.language == "python")
    lines = [line for block in blocks for line, _ in block.commands]
    commands = [line for line in lines if line.startswith("sageserve")]
    ports = dict(re.fullmatch(r"sageserve serve (\S+) --port (\d+)", c).groups() for c in commands)
    assert ports.keys() == servers.keys()
    for hub_id, port in ports.items():
        code = code.replace(f":{port}/", f":{servers[hub_id].ready().port}/")
    return code


def shown_output(code):
    """The lines that the comments after a page's `print` calls show."""
    shown = re.findall(r"(?m)^print\(.*\)  # (.*)", code)
    assert shown
    return shown
