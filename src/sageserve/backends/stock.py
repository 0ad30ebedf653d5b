"""The entry point by which stock TorchServe runs a packaged or a staged `model.mar`."""

import functools
import os
from collections.abc import Callable, Iterator
from typing import Any

from ts.handler_utils.utils import send_intermediate_predict_response
from ts.model_loader import TsModelLoader
from ts.utils.util import get_yaml_config

from sageserve.backends import executor
from sageserve.backends.failures import failure, valid_status
from sageserve.backends.guards import pickles, tracebacks
from sageserve.backends.pipeline import Pipeline
from sageserve.backends.request import ErrorPolicy, Headers, Reply, Request
from sageserve.backends.script.importer import import_handler, import_script, put_first
from sageserve.config.settings import Settings
from sageserve.logs.loggers import log

Handle = Callable[[list[dict[str, Any]], Any], list[Any]]

_NEED_OUR_WORKER = ("shareModel", "warmupRequests", "workerConcurrency")
_handles: list[Handle] = []  # TorchServe's worker holds one model, loaded once.


def handle(data: list[dict[str, Any]] | None, context: Any) -> list[Any] | None:
    """TorchServe calls this once with no data to load the model, and then with each batch."""
    if data is None:
        _handles[:] = [_load(context)]
        return None
    return _handles[0](data, context)


def _load(context: Any) -> Handle:
    archive, root = context.manifest["sageserve"], context.system_properties["model_dir"]
    if "root" in archive:  # A staged folder, which only links to the model.
        root = context.system_properties["model_dir"] = os.path.realpath(
            f"{root}/{archive['root']}"
        )
        os.chdir(root)
        own = get_yaml_config(archive["configFile"]) if archive["configFile"] else None
        context.model_yaml_config = (own or {}) | archive["configKeys"]
    for key in filter((context.model_yaml_config or {}).get, _NEED_OUR_WORKER):
        log.warning("%s has no effect on TorchServe's own worker.", key)
    put_first([os.path.normpath(os.path.join(root, path)) for path in archive["importPaths"]])
    pickles.install()
    tracebacks.install()
    if archive.get("handler") is not None:
        return _load_handler(archive, context)
    script = None
    if archive["module"]:
        script = import_script(
            archive["module"], archive["file"] and os.path.join(root, archive["file"])
        )
    # The stock worker would parse JSON and text bodies first. It asks this for each request.
    os.environ["TS_DECODE_INPUT_REQUEST"] = "false"
    settings = Settings.read(os.environ)
    options = settings.for_model(context.model_yaml_config or {})
    pipeline = Pipeline(script, context, options)
    pipeline.load()
    _, runner, notes = executor.choose(
        pipeline, options.batch_mode, context.system_properties["batch_size"]
    )
    if "stream_fn" in pipeline.hooks:
        notes.append("stream_fn has no effect on TorchServe's own worker.")
    for line in [*pipeline.warnings, *pipeline.model_warnings, *notes]:
        log.warning("%s", line)
    return functools.partial(
        _run, runner, ErrorPolicy(settings.error_details, dict(enumerate(pipeline.steps)))
    )


def _load_handler(archive: dict[str, Any], context: Any) -> Handle:
    """Load a handler that was written for TorchServe, as if the model's own folder were served."""
    facts = context.system_properties
    if archive["module"]:  # A handler service looks for the script itself, by this name.
        os.environ["SAGEMAKER_PROGRAM"] = archive["module"]
    service = TsModelLoader().load(
        context.model_name, facts["model_dir"], import_handler(archive["handler"]), facts["gpu_id"],
        facts["batch_size"], None, facts["limit_max_image_pixels"], context.metrics,
    )  # fmt: skip
    # The handler may have kept the context that it was loaded with, so the two become one.
    context.__dict__ = service.context.__dict__
    entry_point: Handle = service._entry_point
    return entry_point


def _run(
    runner: executor.Runner, policy: ErrorPolicy, data: list[dict[str, Any]], context: Any
) -> list[Any]:
    ids, processors = context.request_ids, context.request_processor
    requests = [_request(ids[i], processors[i], fields) for i, fields in enumerate(data)]
    for request in requests:
        request.error_policy = policy
    bodies = {}
    for request, reply in runner(requests):
        if isinstance(reply.body, Iterator):
            reply = _stream(request, reply, context)
        _set_head(request, reply)
        bodies[request] = reply.body
    context.request_ids, context.request_processor = ids, requests
    return [bodies[request] for request in requests]


def _request(id: str, processor: Any, fields: dict[str, Any]) -> Request:
    headers = Headers(processor.get_request_properties())
    # A file sent as the form field `data`, as in TorchServe's examples, counts as the body.
    name = "data" if "data" in fields and not fields.get("body") else "body"
    body = fields.get(name, b"")
    content_type = headers.get("content-type")
    if name == "data":
        content_type = headers["data"]["content-type"] or content_type
    return Request(id, headers, body, content_type, headers.get("accept"))


def _set_head(request: Request, reply: Reply) -> None:
    """Copy a reply's status and headers to its request, where TorchServe reads them as text."""
    request.reset_reply()
    request.report_status(valid_status(reply.status))
    for name, value in reply.headers.items():
        request.add_response_property(name, str(value))


def _stream(request: Request, reply: Reply, context: Any) -> Reply:
    _set_head(request, reply)
    try:
        for chunk in reply.body:
            send_intermediate_predict_response([chunk], {0: request.id}, "", 200, context)
    except Exception as error:
        # TorchServe cannot break one stream of a batch, so the error becomes its last chunk.
        return failure(request, error)
    return request.reply(b"")
