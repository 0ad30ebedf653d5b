"""SageMaker's runtime API, as boto3's `sagemaker-runtime` client calls it."""

import asyncio
import contextlib
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping

import aiohttp
from aiohttp import web

from sageserve.cli import limits
from sageserve.cli.serve import aws_formats
from sageserve.cli.serve.aws_formats import ServiceError, model_error, validation_error
from sageserve.cli.serve.targets import TargetModels
from sageserve.cli.serve.upstream import Upstream
from sageserve.errors import Unavailable

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]

_PREFIX = "X-Amzn-SageMaker-"
_TARGET = f"{_PREFIX}Target-Model"
# The service drops every header that its API does not define.
_ATTRIBUTES, _SESSION = f"{_PREFIX}Custom-Attributes", f"{_PREFIX}Session-Id"
_TO_MODEL = ("Content-Type", "Accept", _TARGET, _ATTRIBUTES, f"{_PREFIX}Inference-Id", _SESSION)
_SESSION_EVENTS = (f"{_PREFIX}New-Session-Id", f"{_PREFIX}Closed-Session-Id")
_TO_CALLER = ("Content-Type", _ATTRIBUTES, *_SESSION_EVENTS)
_BROKE_OFF = "The model's response broke off before its end."
_TIMED_OUT = b"Your invocation timed out while waiting for a response from container primary."


class RuntimeApi:
    """Translates boto3's calls into the container's requests, with the service's limits."""

    def __init__(self, upstream: Upstream, targets: TargetModels | None) -> None:
        self._upstream = upstream
        self._targets = targets

    def routes(self) -> list[web.RouteDef]:
        base = "/endpoints/{name}"
        return [
            web.post(f"{base}/invocations", _with_aws_errors(self._invoke)),
            web.post(f"{base}/invocations-response-stream", _with_aws_errors(self._invoke_stream)),
            web.post(f"{base}/async-invocations", _with_aws_errors(_refuse_asynchronous)),
        ]

    async def _invoke(self, request: web.Request) -> web.StreamResponse:
        async with self._call(request, limits.INVOCATION_SECONDS) as reply:
            body = await reply.read()
            if len(body) > limits.PAYLOAD_BYTES:
                raise model_error(0, b"The response is over %d bytes." % limits.PAYLOAD_BYTES)
            return web.Response(body=body, headers=_caller_headers(reply))

    async def _invoke_stream(self, request: web.Request) -> web.StreamResponse:
        async with self._call(request, limits.STREAM_SECONDS) as reply:
            headers = _caller_headers(reply)
            if "Content-Type" in headers:
                headers[f"{_PREFIX}Content-Type"] = headers["Content-Type"]
            headers["Content-Type"] = aws_formats.EVENT_STREAM
            response = web.StreamResponse(headers=headers)
            with contextlib.suppress(ConnectionError):  # The caller may leave at any time.
                await response.prepare(request)
                async for event in _as_events(reply):
                    await response.write(event)
            return response

    @contextlib.asynccontextmanager
    async def _call(
        self, request: web.Request, seconds: int
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Invoke the model, and yield its reply. Any failure is raised as a ModelError."""
        body = await _read(request)
        headers = _only(_TO_MODEL, request.headers)
        if accept := request.headers.get(f"{_PREFIX}Accept"):  # The streaming call's Accept.
            headers["Accept"] = accept
        options = {"headers": headers, "data": body, "timeout": aiohttp.ClientTimeout(seconds)}
        try:
            async with (
                self._route(request.headers.get(_TARGET)) as path,
                await self._upstream.send("POST", path, **options) as reply,
            ):
                if not 200 <= reply.status < 300:
                    raise model_error(reply.status, await reply.read())
                yield reply
        except asyncio.TimeoutError:
            raise model_error(0, _TIMED_OUT) from None
        except aiohttp.ClientError:
            raise model_error(0, _BROKE_OFF.encode()) from None

    def _route(self, target: str | None) -> contextlib.AbstractAsyncContextManager[str]:
        """Return a context that gives the container's path for a call, and holds its model."""
        if self._targets and target:
            return self._targets.use(target)
        if self._targets:
            raise validation_error(
                "This is a multi-model endpoint, so the request must have a TargetModel."
            )
        if target:
            raise validation_error(
                "This is not a multi-model endpoint, and does not support TargetModel. "
                "Leave it out, or serve a folder of models with --multi-model."
            )
        return contextlib.nullcontext("/invocations")


async def _refuse_asynchronous(_: web.Request) -> web.StreamResponse:
    raise validation_error(
        "This endpoint does not support asynchronous inference. Use invoke_endpoint."
    )


def _with_aws_errors(handler: Handler) -> Handler:
    """Wrap a handler, so that its errors are answered in the service's format."""

    async def handle(request: web.Request) -> web.StreamResponse:
        try:
            return await handler(request)
        except Unavailable as error:
            response = ServiceError("ServiceUnavailable", str(error)).response()
        except ServiceError as error:
            response = error.response()
        response.headers["x-amzn-RequestId"] = str(uuid.uuid4())
        return response

    return handle


async def _read(request: web.Request) -> bytes:
    try:
        return await request.clone(client_max_size=limits.PAYLOAD_BYTES).read()
    except web.HTTPRequestEntityTooLarge:
        raise validation_error(f"The request body is over {limits.PAYLOAD_BYTES} bytes.") from None


async def _as_events(reply: aiohttp.ClientResponse) -> AsyncIterator[bytes]:
    """Turn the model's chunks into events. A failure becomes the stream's last event."""
    try:
        async for piece, _ in reply.content.iter_chunks():
            if piece:
                yield aws_formats.payload_part(piece)
    except asyncio.TimeoutError:
        message = f"The model did not finish its response in {limits.STREAM_SECONDS} s."
        yield aws_formats.stream_error("ModelInvocationTimeExceeded", message)
    except aiohttp.ClientError:
        yield aws_formats.stream_error("StreamBroken", _BROKE_OFF)


def _caller_headers(reply: aiohttp.ClientResponse) -> dict[str, str]:
    return _only(_TO_CALLER, reply.headers) | {
        "x-amzn-RequestId": reply.headers.get("x-request-id", ""),
        "x-Amzn-Invoked-Production-Variant": "AllTraffic",
    }


def _only(names: tuple[str, ...], headers: Mapping[str, str]) -> dict[str, str]:
    return {name: headers[name] for name in names if name in headers}
