"""Handlers written for TorchServe itself: a prebuilt archive's, and custom handler services."""

import contextlib
import email.parser
import email.policy
import json
import os
from collections.abc import Iterator
from typing import Any
from urllib.parse import parse_qsl

from ts.model_loader import TsModelLoader

from sageserve.backends import cuda
from sageserve.backends.executor import Outcomes, Runner
from sageserve.backends.failures import describe, failure
from sageserve.backends.replies import to_bytes
from sageserve.backends.request import PREDICT, WAIT, Reply, Request, begin_all, focus
from sageserve.errors import SageserveError
from sageserve.logs.loggers import log
from sageserve.protocol.spec import WorkerSpec


class NativeRunner(Runner):
    """Calls `handle(data, context)`, with the data that TorchServe's own worker would give it."""

    def __init__(self, spec: WorkerSpec, handler: str, gpu: int | None, metrics: Any) -> None:
        service = TsModelLoader().load(
            spec.name, spec.root, handler, gpu, spec.batch_size, spec.envelope,
            spec.settings.limit_max_image_pixels, metrics,
        )  # fmt: skip
        self.context = service.context
        self._handle = service._entry_point
        self._is_service = spec.is_service  # Its `Transformer` wants whole bodies.
        self._has_hinted = False

    def decode(self, request: Request) -> None:
        """The handler takes all three steps in one call."""

    def reply(self, request: Request, outcome: Reply) -> Reply:
        return outcome

    def predict(self, inputs: dict[Request, Any]) -> Outcomes:
        focus(self.context, requests := list(inputs), PREDICT)
        data: list[dict[str, Any]] = []
        try:
            data = [self._data(request) for request in requests]
            results = self._handle([dict(fields) for fields in data], self.context)
            if not isinstance(results, list) or len(results) != len(requests):
                raise SageserveError(
                    f"The handler must return a list with one result for each of its "
                    f"{len(requests)} requests, but it returned {results!r:.80}."
                )
        except Exception as error:
            answers = self.recover(requests, error)
            if len(data) == 1 and describe(error)[0] == 500:
                self._point_to_parsing(data[0])
        else:
            answers = map(self._answer, requests, results)
        begin_all(requests, WAIT)
        yield from answers

    def _answer(self, request: Request, result: Any) -> tuple[Request, Reply]:
        try:
            reply = request.reply(to_bytes(result))
        except Exception as error:
            reply = failure(request, error)
        if self._is_service and reply.status >= 500:  # A service may answer errors by itself.
            request.cuda_damage = request.cuda_damage or cuda.damage_in(str(result))
        return request, reply

    def _point_to_parsing(self, fields: dict[str, Any]) -> None:
        kinds = {type(value).__name__ for value in fields.values()} - {"bytearray"}
        if kinds and not self._has_hinted:
            self._has_hinted = True
            log.warning(
                "The handler failed on a body that was parsed into a %s. If it expects bytes, as "
                "under sagemaker-pytorch-inference, set TS_DECODE_INPUT_REQUEST=false.", min(kinds),
            )  # fmt: skip

    def _data(self, request: Any) -> dict[str, Any]:
        fields: list[Any] = [("body", (request.content_type or "").partition(";")[0], request.body)]
        if not self._is_service:
            query = _query_fields(request.query.replace(b";", b"&"))
            fields = [*query, *(_form_fields(request) or fields)]
        # TorchServe's worker reads this for each request, so handlers set it in their own code.
        decodes = os.environ.get("TS_DECODE_INPUT_REQUEST", "true") == "true"
        data = {}
        for name, (kind, value) in {name: rest for name, *rest in fields}.items():
            request.get_request_properties().setdefault(name, {"content-type": kind})
            data[name] = _decoded(value, kind) if decodes else bytearray(value)
        return data


def _query_fields(query: bytes) -> Iterator[tuple[str, str, bytes]]:
    for name, value in parse_qsl(query.decode("latin-1"), True, encoding="latin-1"):
        yield name.encode("latin-1").decode(errors="replace"), "", value.encode("latin-1")


def _form_fields(request: Request) -> list[tuple[str, str, bytes]]:
    content_type = request.content_type or ""
    if content_type.lower().startswith("application/x-www-form-urlencoded"):
        return list(_query_fields(bytes(request.body)))
    if not content_type.lower().startswith("multipart/form-data"):
        return []
    form: Any = email.parser.BytesParser(policy=email.policy.HTTP).parsebytes(
        f"Content-Type: {content_type}\r\n\r\n".encode() + request.body
    )
    return [
        (
            part.get_param("name", "", header="content-disposition"),
            _file_type(part) if part.get_filename() else "",
            part.get_payload(decode=True) or b"",
        )
        for part in form.iter_parts()
    ]


def _file_type(part: Any) -> str:
    return str(part.get("content-type", "application/octet-stream")).partition(";")[0]


def _decoded(value: bytes | bytearray, content_type: str) -> Any:
    """As in TorchServe, a body that does not parse is passed on as it is."""
    with contextlib.suppress(ValueError, RecursionError):
        if content_type == "application/json":
            return json.loads(value.decode())
        if content_type.startswith("text"):
            return value.decode()
    return bytearray(value)
