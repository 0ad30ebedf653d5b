"""aiohttp's WebSocket client, which shares no code with the server's framing, for plain tests."""

import asyncio

import aiohttp

PATH = "/invocations-bidirectional-stream"


class Socket:
    """It reads only while a call waits, so a test can be a slow reader."""

    def __init__(self, server, path=PATH):
        async def connect():
            self._session = aiohttp.ClientSession()
            try:
                url = f"http://127.0.0.1:{server.port}{path}"
                return await self._session.ws_connect(url, max_msg_size=0, autoping=False)
            except BaseException:
                await self._session.close()
                raise

        self._loop = asyncio.new_event_loop()
        try:
            self.client = self.wait(connect())
        except BaseException:
            self._loop.close()
            raise

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.wait(self.client.close())
        self.wait(self._session.close())
        self._loop.close()

    def wait(self, coroutine, seconds=60):
        return self._loop.run_until_complete(asyncio.wait_for(coroutine, seconds))

    def send(self, message, seconds=60):
        send = self.client.send_str if isinstance(message, str) else self.client.send_bytes
        self.wait(send(message), seconds)

    def receive(self):
        """A message, or the code and reason of the close."""
        message = self.wait(self.client.receive())
        is_close = message.type is aiohttp.WSMsgType.CLOSE
        return (message.data, message.extra) if is_close else message.data

    def ask(self, message):
        self.send(message)
        return self.receive()


def refusal(server, path=PATH):
    """The status of a handshake that fails, or None."""
    try:
        with Socket(server, path):
            return None
    except aiohttp.WSServerHandshakeError as error:
        return error.status


def handshake(path=PATH, version=13):
    return (
        f"GET {path} HTTP/1.1\r\nHost: h\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n"
        f"Sec-WebSocket-Key: {'A' * 22}==\r\nSec-WebSocket-Version: {version}\r\n\r\n"
    ).encode()


def frame(opcode, payload, is_last=True):
    """A short frame from a client, for what aiohttp will not send. Its mask changes nothing."""
    return bytes([is_last << 7 | opcode, 0x80 | len(payload), 0, 0, 0, 0]) + payload
