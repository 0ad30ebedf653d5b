"""Passing a WebSocket through to the server, message by message."""

import asyncio
import contextlib

import aiohttp
from aiohttp import WSCloseCode, WSMsgType, web

from sageserve.cli.serve.upstream import Upstream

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
