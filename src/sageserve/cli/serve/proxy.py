"""The routes on the user's port: boto3's, and the container's passed through."""

import asyncio
import contextlib
import functools
import json
import uuid
from collections.abc import Mapping

import aiohttp
from aiohttp import WSCloseCode, WSMsgType, web

from sageserve.cli.serve.runtime_api import RuntimeApi
from sageserve.cli.serve.targets import TargetModels
from sageserve.cli.serve.upstream import Upstream
from sageserve.errors import BodyTooLarge, SageserveError, Unavailable, error_body
from sageserve.server.gateway.routes import WEBSOCKET_PATH

# These describe one connection, not the message.
_HOP_HEADERS = {"connection", "keep-alive", "transfer-encoding", "expect", "upgrade", "te"}


def make_app(
    upstream: Upstream, targets: TargetModels | None, max_request_size: int
) -> web.Application:
    app = web.Application(client_max_size=max_request_size)
    app.add_routes(RuntimeApi(upstream, targets).routes())
    app.router.add_route("*", "/{path:.*}", functools.partial(_pass_on, upstream, targets))
    return app


async def _pass_on(
    upstream: Upstream, targets: TargetModels | None, request: web.Request
) -> web.StreamResponse:
    try:
        if request.path == "/ping" and upstream.is_starting:
            raise Unavailable("The server is starting. Try again when /ping answers 200.")
        if request.path == WEBSOCKET_PATH and is_handshake(request):
            return await relay(upstream, request)
        body = await _read(request)
        if targets and (request.method, request.path) == ("POST", "/models"):
            body = await _with_staged_url(targets, body)
        headers = _end_to_end(request.headers, "content-length")
        reply = await upstream.send(
            request.method, request.rel_url.raw_path_qs, headers=headers, data=body or None
        )
    except SageserveError as error:
        content = error_body(error.status, str(error), str(uuid.uuid4()))
        return web.Response(status=error.status, body=content, content_type="application/json")

    async with reply:
        response = web.StreamResponse(status=reply.status, headers=_end_to_end(reply.headers))
        try:
            await response.prepare(request)
            async for piece, _ in reply.content.iter_chunks():
                await response.write(piece)
        except (aiohttp.ClientError, ConnectionError):
            if request.transport:  # Without its last chunk, it cannot pass for a whole answer.
                request.transport.close()
        return response


async def _read(request: web.Request) -> bytes:
    try:
        return await request.read()
    except web.HTTPRequestEntityTooLarge:
        raise BodyTooLarge(
            f"The request body is over {request.client_max_size} bytes. "
            "Send less, or raise TS_MAX_REQUEST_SIZE."
        ) from None


async def _with_staged_url(targets: TargetModels, body: bytes) -> bytes:
    """The server loads only from its own store. It is left to explain any other kind of body."""
    with contextlib.suppress(ValueError, LookupError, TypeError):
        order = json.loads(body)
        if order["url"][0] == "/" and (model := targets.find(order["url"])):
            return json.dumps(order | {"url": str(await targets.stage(model))}).encode()
    return body


def _end_to_end(headers: Mapping[str, str], *dropped: str) -> list[tuple[str, str]]:
    return [pair for pair in headers.items() if pair[0].lower() not in {*_HOP_HEADERS, *dropped}]


_End = web.WebSocketResponse | aiohttp.ClientWebSocketResponse


def is_handshake(request: web.Request) -> bool:
    return web.WebSocketResponse().can_prepare(request).ok


async def relay(upstream: Upstream, request: web.Request) -> web.StreamResponse:
    try:
        server = await upstream.open_websocket(request.rel_url.raw_path_qs)
    except aiohttp.WSServerHandshakeError as refusal:
        return web.Response(status=refusal.status)
    # The server enforces the limit on a message.
    caller = web.WebSocketResponse(max_msg_size=0, compress=False)
    async with server:
        await caller.prepare(request)
        await asyncio.gather(_copy(caller, server), _copy(server, caller))
    return caller


async def _copy(source: _End, target: _End) -> None:
    while (message := await source.receive()).type in (WSMsgType.TEXT, WSMsgType.BINARY):
        with contextlib.suppress(ConnectionError):  # The other direction will see that too.
            send = target.send_str if message.type is WSMsgType.TEXT else target.send_bytes
            await send(message.data)
    if message.type is WSMsgType.CLOSE:
        reason = (message.extra or "").encode()
        await target.close(code=message.data or WSCloseCode.OK, message=reason)
    else:
        await target.close(code=WSCloseCode.GOING_AWAY)
