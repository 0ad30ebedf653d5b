"""One archive on stock TorchServe and on us, over content types, forms, replies and variables."""

import json

import pytest
from support.models import write_files
from support.server import Server, until

STOCK = "from ts.model_server import start; start()"
OPTIONS = "--start --foreground --ncs --model-store store --models"
HANDLER = """
    import json, os

    os.environ.update(json.loads(os.environ.get("SET_AT_IMPORT", "{}")))

    def handle(data, context):
        if data is None:
            return None
        if code := context.get_request_header(0, "Run"):
            return eval(code, globals() | {"context": context})
        headers = context.get_all_request_header(0)
        types = {name: value for name, value in headers.items() if isinstance(value, dict)}
        fields = sorted(data[0].items()) if type(data[0]) is dict else data
        return [repr([fields, sorted(types.items())])]
"""
MANIFEST = {
    "runtime": "python",
    "model": {"modelName": "model", "modelVersion": "2", "handler": "h.py", "configFile": "c.yaml"},
}
JSON, FORM = "application/json", "application/x-www-form-urlencoded"


def multipart(*parts):
    lines = [
        f"--B\r\nContent-Disposition: form-data; {head}\r\n\r\n{text}\r\n" for head, text in parts
    ]
    return "".join([*lines, "--B--\r\n"]), "multipart/form-data; boundary=B"


TYPES = [
    JSON, f"{JSON}; charset=utf-8", f"{JSON};charset=latin-1", f"{JSON} ; a=b", "Application/JSON",
    "application/jsonlines", "application/ld+json", "text/plain", "text/csv; charset=utf-8",
    "TEXT/plain", "textual", "application/octet-stream", "image/png", "", None,
]  # fmt: skip
BODIES = ['{"a": [1, "é"]}', "{", "", "NaN", b"\xff\xfe", b'\xef\xbb\xbf{"a": 1}']
QUERIES = ["a=1&b=%C3%A9", "a=1&a=2", "a", "a=b+c", "body=1", "a=1;b=2"]
REQUESTS = [
    *((body, kind, "") for kind in TYPES for body in BODIES),
    *(("x", "a/b", query) for query in QUERIES),
    *((body, FORM, "") for body in ("a=1&b=%C3%A9", "a=1&a=2", "a=&b", "a=b+c", '{"a": 1}', "")),
    ("a=1", f"{FORM}; charset=utf-8", "b=2"),
    (*multipart(('name="a"', "é"), ('name="b"', "")), ""),
    (*multipart(('name="a"\r\nContent-Type: application/json', "[1]")), ""),
    (*multipart(('name="data"; filename="f"', "x\r\ny")), "q=1"),
    *(
        (*multipart((f'name="data"; filename="f"\r\nContent-Type: {kind}', "[1]")), "")
        for kind in (JSON, f"{JSON}; charset=utf-8", "text/plain", "image/PNG")
    ),
]  # fmt: skip
REPLIES = [
    "['\\xe9']", "[b'\\xff']", "[bytearray(b'x')]", "[{'a': [1, '\\xe9']}]", "[[1, 2.5]]", "[None]",
    "[7]", "[True]", "[(1, 2)]", "['']", "[float('nan')]", "[{1: 2}]",
    "[context.set_response_status(201) or 'x']",
    "[context.set_response_status(404, 'Gone') or 'x']",
    "[context.set_response_content_type(0, 'a/b') or 'x']",
    "[context.set_response_header(0, 'Mine', 'v') or 'x']",
    "[[context.model_name, context.manifest, context.model_yaml_config]]",
    "[sorted(context.system_properties)]",
    "[[context.system_properties[k] for k in ('gpu_id', 'batch_size', 'server_version')]]",
    "[sorted(os.listdir(context.system_properties['model_dir']))]",
    "[os.path.samefile('.', context.system_properties['model_dir'])]",
    "[[os.environ[f'TS_{n}'] for n in ('DECODE_INPUT_REQUEST', 'IPEX_ENABLE', 'IPEX_GPU_ENABLE')]]",
    "[[context.get_request_header(0, 'body'), context.get_sequence_id(0)]]",
]  # fmt: skip
ENVELOPED = [
    ('{"instances": [[1], [2]]}', JSON, ""),
    ('{"instances": [{"b64": "eA=="}]}', JSON, ""),
]
# TorchServe loses the end of a form that has no "=". We pass it on.
KNOWN = [(body, FORM, "") for body in ("a=&b", '{"a": 1}', "")]
# TorchServe's worker reads these after it has imported the handler.
READ_LATE = {"TS_DECODE_INPUT_REQUEST": "false"} | {
    f"TS_REQUEST_SEQUENCE_{part}": part for part in ("ID", "START", "END")
}
SEQUENCE_KEYS = "[[v for k, v in vars(context).items() if k.startswith('header_key')]]"
CASES = {
    "defaults": ({}, REQUESTS, REPLIES),
    "undecoded": ({"TS_DECODE_INPUT_REQUEST": "false"}, REQUESTS, []),
    "set at import": ({"SET_AT_IMPORT": json.dumps(READ_LATE)}, REQUESTS, [SEQUENCE_KEYS]),
    "body envelope": ({"TS_SERVICE_ENVELOPE": "body"}, REQUESTS[:6], []),
    "json envelope": ({"TS_SERVICE_ENVELOPE": "json"}, ENVELOPED, []),
}


def value_of(reply):
    """Our JSON is compact, where TorchServe's is indented."""
    try:
        body = repr(reply.json())
    except ValueError:
        body = reply.body
    return reply.status, reply.headers["Content-Type"], reply.headers["Mine"], body


def seen_in(server, requests, replies):
    until(lambda: server.ready().invoke(*ENVELOPED[0][:2]).status == 200)
    seen = {
        (body, kind, query): server.invoke(body, kind, path=f"/invocations?{query}")
        for body, kind, query in requests
    }
    seen |= {code: server.invoke("", "a/b", headers={"Run": code}) for code in replies}
    return {case: value_of(reply) for case, reply in seen.items()}


@pytest.mark.parametrize(("variables", "requests", "replies"), CASES.values(), ids=CASES)
def test_a_handler_sees_and_answers_the_same(tmp_path, reference, variables, requests, replies):
    files = {"h.py": HANDLER, "c.yaml": "mine: 1", "MAR-INF/MANIFEST.json": json.dumps(MANIFEST)}
    write_files(tmp_path / "model", files)
    write_files(tmp_path, {"ts.properties": "enable_envvars_config=true\nipex_gpu_enable=true"})
    (tmp_path / "store").mkdir()
    variables = variables | {
        "TS_CONFIG_FILE": tmp_path / "ts.properties",
        "TS_DEFAULT_WORKERS_PER_MODEL": 1,
    }
    with reference(
        tmp_path, STOCK, *OPTIONS.split(), f"model={tmp_path}/model", **variables
    ) as server:
        theirs = seen_in(server, requests, replies)
    with Server(tmp_path, **variables) as server:
        ours = seen_in(server, requests, replies)
    differences = {case: (theirs[case], ours[case]) for case in ours if theirs[case] != ours[case]}
    print(f"{len(ours)} cases. Theirs and ours, where they differ:", *differences.items(), sep="\n")
    assert differences.keys() == set(KNOWN) & set(requests)
