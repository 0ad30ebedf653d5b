"""The backend for handlers that were written for TorchServe itself.

Such a handler is a prebuilt archive's own, or a custom handler service from SAGEMAKER_HANDLER.
"""

import contextlib
import email.parser
import email.policy
import json
import os
import uuid
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple
from urllib.parse import parse_qsl

from ts.model_loader import TsModelLoader
from ts.utils.util import get_yaml_config

from sageserve.backends import cuda
from sageserve.backends.context import bind_requests
from sageserve.backends.failures import describe
from sageserve.backends.interface import Backend, Failure
from sageserve.backends.replies import to_bytes
from sageserve.backends.request import Reply, Request
from sageserve.errors import SageserveError
from sageserve.logs.loggers import Throttle, log
from sageserve.protocol.messages import Capabilities
from sageserve.protocol.spec import ModelSpec

Handle = Callable[[list[dict[str, Any]], Any], Any]


class _Field(NamedTuple):
    """One named part of a request: its body, a query parameter or a form field."""

    name: str
    content_type: str
    value: bytes | bytearray


class TorchServeBackend(Backend):
    """Calls `handle(data, context)`, with the data that TorchServe's own worker would give it."""

    def __init__(self, spec: ModelSpec, module: ModuleType, context: Any) -> None:
        # A handler service's `Transformer` mixes up a batch's headers, and wants whole bodies.
        self.capabilities = Capabilities(
            "native", fuses_batches=not spec.is_service, steps=(None, "handle", None)
        )
        self._is_service = spec.is_service
        self._context = context
        self._handle = initialize_handler(module, spec.handler or "", context, spec.envelope)
        self._parsing_warning = Throttle()

    def decode(self, request: Request) -> list[_Field]:
        content_type = (request.content_type or "").partition(";")[0]
        fields = [_Field("body", content_type, request.body)]
        if not self._is_service:
            query = _query_fields(request.query.replace(b";", b"&"))
            fields = [*query, *(_form_fields(request) or fields)]
        fields = list({field.name: field for field in fields}.values())  # The last of a name wins.
        headers = request.get_request_properties()
        for field in fields:
            headers.setdefault(field.name, {"content-type": field.content_type})
        return fields

    def predict(self, inputs: list[list[_Field]]) -> Sequence[bytes | Failure]:
        bind_requests(self._context)
        data = list(map(_parse, inputs))
        try:
            results = self._handle([dict(fields) for fields in data], self._context)
            if not isinstance(results, list) or len(results) != len(data):
                raise SageserveError(
                    f"The handler must return a list with one result for each of its "
                    f"{len(data)} requests, but it returned {results!r:.80}."
                )
        except Exception as error:
            if len(data) == 1 and describe(error)[0] == 500:
                self._warn_of_parsing(data[0])
            raise
        return list(map(_body_or_failure, results))

    def encode(self, request: Request, prediction: bytes) -> Reply:
        reply = request.reply(prediction)
        if self._is_service and reply.status >= 500:  # A service may answer errors by itself.
            request.note_sticky_error(cuda.sticky_error_in(prediction.decode(errors="replace")))
        return reply

    def _warn_of_parsing(self, fields: dict[str, Any]) -> None:
        """Say once that the handler may have failed because it expects bytes."""
        kinds = {type(value).__name__ for value in fields.values()} - {"bytearray"}
        if kinds and self._parsing_warning.allow():
            log.warning(
                "The handler failed on a body that was parsed into a %s. If it expects bytes, as "
                "under sagemaker-pytorch-inference, set TS_DECODE_INPUT_REQUEST=false.",
                min(kinds),
            )


def read_archive(root: str) -> tuple[dict[str, Any] | None, Any]:
    """Read the manifest of an unpacked archive and the yaml that it names, where they exist."""
    file = Path(root, "MAR-INF", "MANIFEST.json")
    if not file.exists():
        return None, {}
    manifest = json.loads(file.read_bytes())
    name = manifest.get("model", {}).get("configFile")
    return manifest, get_yaml_config(os.path.join(root, name)) if name else {}


def initialize_handler(
    module: ModuleType, handler: str, context: Any, envelope: str | None = None
) -> Handle:
    """Let a handler load its model, and return its entry point.

    `TsModelLoader.load` would make a context of its own, so only its helpers are used.
    """
    loader, function = TsModelLoader(), handler.partition(":")[2] or "handle"
    if hasattr(module, function):
        handle, initialize = loader._get_function_entry_point(module, function)
    else:
        handle, initialize = loader._get_class_entry_point(module)
    if envelope is not None:
        handle = loader._load_default_envelope(envelope)(handle).handle
    if context.metrics is not None:  # The metrics of a load need an id, as those of a request do.
        context.metrics.set_request_ids(str(uuid.uuid4()))
    initialize(context)
    return handle  # type: ignore[no-any-return]


def _body_or_failure(result: Any) -> bytes | Failure:
    try:
        return to_bytes(result)
    except Exception as error:
        return Failure(error)


def _parse(fields: list[_Field]) -> dict[str, Any]:
    """Make a handler's data of one request's fields."""
    # TorchServe's worker reads this for each request, so handlers set it in their own code.
    if os.environ.get("TS_DECODE_INPUT_REQUEST", "true") != "true":
        return {field.name: bytearray(field.value) for field in fields}
    return {field.name: _parse_value(field) for field in fields}


def _parse_value(field: _Field) -> Any:
    """Parse JSON or text. As in TorchServe, a value that does not parse is passed on as bytes."""
    with contextlib.suppress(ValueError, RecursionError):
        if field.content_type == "application/json":
            return json.loads(field.value.decode())
        if field.content_type.startswith("text"):
            return field.value.decode()
    return bytearray(field.value)


def _query_fields(query: bytes) -> Iterator[_Field]:
    for name, value in parse_qsl(query.decode("latin-1"), True, encoding="latin-1"):
        yield _Field(name.encode("latin-1").decode(errors="replace"), "", value.encode("latin-1"))


def _form_fields(request: Request) -> list[_Field]:
    """Split a form into its fields. A body of any other type has none."""
    content_type = request.content_type or ""
    if content_type.lower().startswith("application/x-www-form-urlencoded"):
        return list(_query_fields(bytes(request.body)))
    if not content_type.lower().startswith("multipart/form-data"):
        return []
    form: Any = email.parser.BytesParser(policy=email.policy.HTTP).parsebytes(
        f"Content-Type: {content_type}\r\n\r\n".encode() + request.body
    )
    fields = []
    for part in form.iter_parts():
        name = part.get_param("name", "", header="content-disposition")
        file_type = str(part.get("content-type", "application/octet-stream")).partition(";")[0]
        value = part.get_payload(decode=True) or b""
        fields.append(_Field(name, file_type if part.get_filename() else "", value))
    return fields
