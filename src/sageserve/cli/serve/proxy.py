"""The proxy on the user's port. It answers boto3's routes, and forwards all the others."""

import asyncio
import contextlib
import functools
import json
import re
import uuid
from collections.abc import Mapping

import aiohttp
from aiohttp import WSCloseCode, WSMsgType, web

from sageserve.cli.serve.runtime_api import RuntimeApi
from sageserve.cli.serve.targets import TargetModels
from sageserve.cli.serve.upstream import Upstream
from sageserve.errors import BodyTooLarge, NotFound, SageserveError, Unavailable, error_body
from sageserve.protocol.frames import WEBSOCKET

# Hop-by-hop headers describe one connection, so a proxy does not forward them.
_HOP_HEADERS = {"connection", "keep-alive", "transfer-encoding", "expect", "upgrade", "te"}
# The proxy makes a WebSocket handshake of its own with each side.
_HANDSHAKE_HEADERS = [f"sec-websocket-{name}" for name in ("key", "version", "extensions")]
# SageMaker offers a container's /v1 routes to OpenAI's clients below this path.
_OPENAI_PREFIX = re.compile(r"^(/endpoints/[^/?]+)?/openai(?=/v1/)")

_WebSocket = web.WebSocketResponse | aiohttp.ClientWebSocketResponse


def make_app(
    upstream: Upstream, targets: TargetModels | None, max_request_size: int
) -> web.Application:
    app = web.Application(client_max_size=max_request_size)
    app.add_routes(RuntimeApi(upstream, targets).routes())
    app.router.add_route("*", "/{path:.*}", functools.partial(_forward, upstream, targets))
    return app


async def _forward(
    upstream: Upstream, targets: TargetModels | None, request: web.Request
) -> web.StreamResponse:
    """Pass a request on to the server, and stream its reply back."""
    path = _OPENAI_PREFIX.sub("", request.rel_url.raw_path_qs)
    try:
        if request.path == "/ping" and upstream.is_starting:
            raise Unavailable("The server is starting. Try again when /ping answers 200.")
        if request.path == WEBSOCKET and web.WebSocketResponse().can_prepare(request).ok:
            return await _relay_websocket(upstream, request)
        if targets and request.path == "/invocations":
            raise NotFound(
                "This is a multi-model endpoint. Use POST /endpoints/local/invocations, and name "
                "the model in the header X-Amzn-SageMaker-Target-Model."
            )
        body = await _read(request)
        if targets and (request.method, request.path) == ("POST", "/models"):
            body = await _with_staged_url(targets, body)
        headers = _end_to_end(request.headers, "content-length")
        reply = await upstream.send(request.method, path, headers=headers, data=body or None)
    except SageserveError as error:
        content = error_body(error.status, str(error), str(uuid.uuid4()), path)
        return web.Response(status=error.status, body=content, content_type="application/json")

    async with reply:
        response = web.StreamResponse(status=reply.status, headers=_end_to_end(reply.headers))
        try:
            await response.prepare(request)
            async for piece, _ in reply.content.iter_chunks():
                await response.write(piece)
        except (aiohttp.ClientError, ConnectionError):
            if request.transport:  # Hang up, so that a broken reply cannot pass for a whole one.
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
    """Stage the model that a load request names, and point the request at the staged copy.

    The server loads only from its own store. Any other body is left for the server to refuse.
    """
    with contextlib.suppress(ValueError, LookupError, TypeError):
        load = json.loads(body)
        if load["url"][0] == "/" and (model := targets.find(load["url"])):
            return json.dumps(load | {"url": str(await targets.stage(model))}).encode()
    return body


def _end_to_end(headers: Mapping[str, str], *dropped: str) -> list[tuple[str, str]]:
    """Return the headers to forward: all but the hop-by-hop ones and `dropped`."""
    return [pair for pair in headers.items() if pair[0].lower() not in {*_HOP_HEADERS, *dropped}]


async def _relay_websocket(upstream: Upstream, request: web.Request) -> web.StreamResponse:
    headers = _end_to_end(request.headers, *_HANDSHAKE_HEADERS)
    try:
        server = await upstream.open_websocket(request.rel_url.raw_path_qs, headers)
    except aiohttp.WSServerHandshakeError as refusal:
        return web.Response(status=refusal.status)
    # The proxy sets no limit on a message's size, since the server enforces one.
    caller = web.WebSocketResponse(max_msg_size=0, compress=False)
    async with server:
        await caller.prepare(request)
        await asyncio.gather(_copy_messages(caller, server), _copy_messages(server, caller))
    return caller


async def _copy_messages(source: _WebSocket, target: _WebSocket) -> None:
    """Copy messages in one direction until the source closes, and then close the target."""
    while (message := await source.receive()).type in (WSMsgType.TEXT, WSMsgType.BINARY):
        with contextlib.suppress(ConnectionError):  # A closed target ends the opposite copy.
            send = target.send_str if message.type is WSMsgType.TEXT else target.send_bytes
            await send(message.data)
    if message.type is WSMsgType.CLOSE:
        reason = (message.extra or "").encode()
        await target.close(code=message.data or WSCloseCode.OK, message=reason)
    else:
        await target.close(code=WSCloseCode.GOING_AWAY)
