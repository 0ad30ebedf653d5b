"""SageMaker's runtime API, as boto3's `sagemaker-runtime` client calls it."""

import asyncio
import contextlib
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping

import aiohttp
from aiohttp import web

from sageserve.cli import limits
from sageserve.cli.serve import aws_formats
from sageserve.cli.serve.aws_formats import ServiceError, invalid, model_error
from sageserve.cli.serve.targets import TargetModels
from sageserve.cli.serve.upstream import Upstream
from sageserve.errors import Unavailable

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]

_PREFIX = "X-Amzn-SageMaker-"
_TARGET = f"{_PREFIX}Target-Model"
# The service drops every header that its API does not define.
_REQUEST_HEADERS = (
    "Content-Type", "Accept", _TARGET, f"{_PREFIX}Custom-Attributes", f"{_PREFIX}Inference-Id",
    f"{_PREFIX}Session-Id",
)  # fmt: skip
_REPLY_HEADERS = (
    "Content-Type", f"{_PREFIX}Custom-Attributes", f"{_PREFIX}New-Session-Id", f"{_PREFIX}Closed-Session-Id",
)  # fmt: skip
_TIMED_OUT = b"Your invocation timed out while waiting for a response from container primary."


class RuntimeApi:
    def __init__(self, upstream: Upstream, targets: TargetModels | None) -> None:
        self._upstream = upstream
        self._targets = targets

    def routes(self) -> list[web.RouteDef]:
        handlers: dict[str, Handler] = {
            "invocations": self._invoke,
            "invocations-response-stream": self._invoke_with_stream,
            "async-invocations": _refuse_asynchronous,
        }
        return [
            web.post(f"/endpoints/{{name}}/{end}", _with_aws_errors(f))
            for end, f in handlers.items()
        ]

    async def _invoke(self, request: web.Request) -> web.StreamResponse:
        async with self._call(request, limits.INVOCATION_SECONDS) as reply:
            body = await reply.read()
            if len(body) > limits.PAYLOAD_BYTES:
                raise model_error(0, b"The response is over %d bytes." % limits.PAYLOAD_BYTES)
            return web.Response(body=body, headers=_caller_headers(reply))

    async def _invoke_with_stream(self, request: web.Request) -> web.StreamResponse:
        async with self._call(request, limits.STREAM_SECONDS) as reply:
            headers = _caller_headers(reply)
            if "Content-Type" in headers:
                headers[f"{_PREFIX}Content-Type"] = headers["Content-Type"]
            response = web.StreamResponse(
                headers=headers | {"Content-Type": aws_formats.CONTENT_TYPE}
            )
            with contextlib.suppress(ConnectionError):  # The caller may leave at any time.
                await response.prepare(request)
                async for event in _as_events(reply):
                    await response.write(event)
            return response

    @contextlib.asynccontextmanager
    async def _call(
        self, request: web.Request, seconds: int
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """The model's reply, if it is a success."""
        body = await _read(request)
        headers = _only(_REQUEST_HEADERS, request.headers)
        if accept := request.headers.get(f"{_PREFIX}Accept"):  # The streaming call's name for it.
            headers["Accept"] = accept
        timeout = aiohttp.ClientTimeout(total=seconds)
        try:
            async with (
                self._route(request.headers.get(_TARGET)) as path,
                await self._upstream.send(
                    "POST", path, headers=headers, data=body, timeout=timeout
                ) as reply,
            ):
                if not 200 <= reply.status < 300:
                    raise model_error(reply.status, await reply.read())
                yield reply
        except asyncio.TimeoutError:
            raise model_error(0, _TIMED_OUT) from None
        except aiohttp.ClientError:
            raise model_error(0, b"The model's response broke off before its end.") from None

    def _route(self, target: str | None) -> contextlib.AbstractAsyncContextManager[str]:
        if self._targets and target:
            return self._targets.use(target)
        if self._targets:
            raise invalid("This is a multi-model endpoint, so the request must have a TargetModel.")
        if target:
            raise invalid(
                "This is not a multi-model endpoint, and does not support TargetModel. "
                "Leave it out, or serve a folder of models with --multi-model."
            )
        return contextlib.nullcontext("/invocations")


async def _refuse_asynchronous(_: web.Request) -> web.StreamResponse:
    raise invalid("This endpoint does not support asynchronous inference. Use invoke_endpoint.")


def _with_aws_errors(handler: Handler) -> Handler:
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
        raise invalid(f"The request body is over {limits.PAYLOAD_BYTES} bytes.") from None


async def _as_events(reply: aiohttp.ClientResponse) -> AsyncIterator[bytes]:
    try:
        async for piece, _ in reply.content.iter_chunks():
            if piece:
                yield aws_formats.payload_part(piece)
    except asyncio.TimeoutError:
        message = f"The model did not finish its response in {limits.STREAM_SECONDS} s."
        yield aws_formats.stream_error("ModelInvocationTimeExceeded", message)
    except aiohttp.ClientError:
        yield aws_formats.stream_error(
            "StreamBroken", "The model's response broke off before its end."
        )


def _caller_headers(reply: aiohttp.ClientResponse) -> dict[str, str]:
    return _only(_REPLY_HEADERS, reply.headers) | {
        "x-amzn-RequestId": reply.headers.get("x-request-id", ""),
        "x-Amzn-Invoked-Production-Variant": "AllTraffic",
    }


def _only(names: tuple[str, ...], headers: Mapping[str, str]) -> dict[str, str]:
    return {name: headers[name] for name in names if name in headers}
