"""The entry point by which stock TorchServe runs a packaged or a staged `model.mar`."""

import functools
import os
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ts.handler_utils.utils import send_intermediate_predict_response
from ts.utils.util import get_yaml_config

from sageserve.backends.executor import Executor
from sageserve.backends.failures import error_reply, valid_status
from sageserve.backends.loader import import_code, load_backend
from sageserve.backends.request import ErrorPolicy, Headers, Reply, Request
from sageserve.backends.script.importer import put_first
from sageserve.backends.torchserve import Handle, initialize_handler, read_archive
from sageserve.config.settings import Settings
from sageserve.logs.loggers import log
from sageserve.protocol.spec import ModelSpec

_KEYS_FOR_OUR_WORKER = ("shareModel", "warmupRequests", "workerConcurrency")
_handles: list[Handle] = []  # TorchServe's worker holds one model, loaded once.


def handle(data: list[dict[str, Any]] | None, context: Any) -> Any:
    """Load the model when TorchServe gives no data, which it does once, and else run a batch."""
    if data is None:
        _handles[:] = [_load(context)]
        return None
    return _handles[0](data, context)


def _load(context: Any) -> Handle:
    """Load the model that the manifest's `sageserve` key describes."""
    archive, facts = context.manifest["sageserve"], context.system_properties
    if "root" in archive:  # A staged folder only links to the model.
        facts["model_dir"] = os.path.realpath(f"{facts['model_dir']}/{archive['root']}")
        os.chdir(facts["model_dir"])
        own = get_yaml_config(archive["configFile"]) if archive["configFile"] else None
        context.model_yaml_config = (own or {}) | archive["configKeys"]
    root, model_yaml = facts["model_dir"], context.model_yaml_config or {}
    for key in filter(model_yaml.get, _KEYS_FOR_OUR_WORKER):
        log.warning("%s has no effect on TorchServe's own worker.", key)
    put_first([os.path.normpath(os.path.join(root, path)) for path in archive["importPaths"]])
    file = os.path.join(root, archive["file"]) if archive.get("file") else None
    spec = ModelSpec(context.model_name, root, root, Settings(), facts["batch_size"])
    spec = replace(spec, module=archive["module"], script_file=file, handler=archive.get("handler"))
    code = import_code(spec)

    if code and spec.handler is not None:
        # TorchServe then calls the handler as if the model's own folder were served.
        context.manifest, context.model_yaml_config = read_archive(root)
        return initialize_handler(code, spec.handler, context)

    # The stock worker would parse JSON and text bodies first. It reads this for each request.
    os.environ["TS_DECODE_INPUT_REQUEST"] = "false"
    # The settings are read only now, since the script's import may have set variables.
    settings = replace(Settings.read(os.environ).for_model(model_yaml), stock_worker=True)
    loaded = load_backend(replace(spec, settings=settings), code, context, _warn)
    _warn(list(loaded.warnings))
    return functools.partial(_run, Executor(loaded.backend), loaded.error_policy)


def _warn(warnings: list[str]) -> None:
    for warning in warnings:
        log.warning("%s", warning)


def _run(
    executor: Executor, policy: ErrorPolicy, data: list[dict[str, Any]], context: Any
) -> list[Any]:
    """Run a batch, and leave each reply's status and headers where TorchServe reads them."""
    ids, processors = context.request_ids, context.request_processor
    requests = [_request(ids[i], processors[i], fields, policy) for i, fields in enumerate(data)]
    bodies = {}
    for request, reply in executor.run(requests):
        if isinstance(reply.body, Iterator):
            reply = _stream(request, reply, context)
        _set_head(request, reply)
        bodies[request] = reply.body
    context.request_ids, context.request_processor = ids, requests
    return [bodies[request] for request in requests]


def _request(id: str, processor: Any, fields: dict[str, Any], policy: ErrorPolicy) -> Request:
    """Make our request of TorchServe's record and data."""
    headers = Headers(processor.get_request_properties())
    body, content_type = fields.get("body", b""), headers.get("content-type")
    # A file sent as the form field `data`, as in TorchServe's examples, counts as the body.
    if "data" in fields and not body:
        body, content_type = fields["data"], headers["data"]["content-type"] or content_type
    return Request(id, headers, body, content_type, headers.get("accept"), policy)


def _set_head(request: Request, reply: Reply) -> None:
    """Copy a reply's status and headers to its request, where TorchServe reads them as text."""
    request.reset_reply()
    request.report_status(valid_status(reply.status))
    for name, value in reply.headers.items():
        request.add_response_property(name, str(value))


def _stream(request: Request, reply: Reply, context: Any) -> Reply:
    """Send a reply's chunks as intermediate responses, and return the reply that ends them."""
    _set_head(request, reply)
    context.request_processor = [request]  # TorchServe reads the head from there.
    try:
        for chunk in reply.body:
            send_intermediate_predict_response([chunk], {0: request.id}, "", 200, context)
    except Exception as error:
        # TorchServe cannot break one stream of a batch, so the error becomes its last chunk.
        return error_reply(request, error)
    return request.reply(b"")
