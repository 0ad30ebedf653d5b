"""Taking a pool's requests to TorchServe's prediction route, and its replies back."""

import asyncio
import os
from pathlib import Path

import aiohttp
from yarl import URL

from sageserve.errors import SageserveError, TimedOut
from sageserve.server.engines.torchserve.management import ApiKeys
from sageserve.server.pool.pool import Pool
from sageserve.server.pool.queue import Job
from sageserve.system.tasks import Spawn

# These headers describe one connection, so they are not passed on in either direction.
_OWN_HEADERS = {
    b"connection", b"content-length", b"expect", b"keep-alive", b"te", b"transfer-encoding",
    b"ts_stream_next", b"upgrade", b"x-request-id",
}  # fmt: skip


class Forwarder:
    """Sends the JVM every request at once, since only it knows which worker has a session."""

    def __init__(self, pool: Pool, socket: Path, keys: ApiKeys, id: str, spawn: Spawn) -> None:
        self._pool = pool
        self._keys = keys
        # Unlike /predictions, this route passes the query string on, as /invocations does.
        self._url = f"http://torchserve/models/{id}/invoke"
        self._spawn = spawn
        self._running: dict[int, asyncio.Task[None]] = {}
        # The JVM times a running request, though not in every mode, and never a waiting one.
        self._timeout = pool.config.queue_timeout + pool.config.response_timeout
        self._session = aiohttp.ClientSession(
            connector=aiohttp.UnixConnector(str(socket), limit=0),
            timeout=aiohttp.ClientTimeout(sock_read=self._timeout),
            skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
            auto_decompress=False,
            cookie_jar=aiohttp.DummyCookieJar(),
        )

    def dispatch(self) -> None:
        """Forward the waiting requests, and stop waiting for those that the pool has dropped."""
        pool = self._pool
        for number in self._running.keys() - pool.jobs.keys():
            self._running.pop(number).cancel()
        if pool.ready:
            for job in pool.take_queued():
                self._running[job.number] = self._spawn(self._serve(job))

    async def close(self) -> None:
        self.dispatch()
        await self._session.close()

    async def _serve(self, job: Job) -> None:
        try:
            await self._forward(job)
        except asyncio.TimeoutError:
            job.caller.fail(TimedOut(f"TorchServe gave no answer for {self._timeout} s."))
        except (aiohttp.ClientError, OSError, ValueError) as error:
            job.caller.fail(SageserveError(f"Forwarding to TorchServe failed: {error}"))
        finally:
            self._pool.mark_done(job)

    async def _forward(self, job: Job) -> None:
        """Send one request to the JVM, and pass its reply on, whole or as a stream."""
        caller = job.caller
        if job.number not in self._pool.jobs:  # The caller has hung up, and the body is gone.
            return
        *_, query, pairs, body = caller.for_worker(job.number, None)
        if caller.file is not None:
            body = os.pread(caller.file, os.fstat(caller.file).st_size, 0)
        # The JVM checks the first header of a name, and shows handlers the last. So they see the
        # caller's Authorization or an empty one, and cannot echo our key.
        headers = [("Authorization", self._keys.inference), ("Authorization", "")]
        headers += [
            (name.decode(), value.decode(errors="replace"))
            for name, value in pairs
            if name.lower() not in _OWN_HEADERS
        ]
        # The JVM runs a request even after a hang-up, so it goes on counting against the queue.
        has_left, has_room = asyncio.Event(), asyncio.Event()
        has_room.set()

        def on_hangup() -> None:
            has_left.set()
            has_room.set()

        caller.call_on_hangup(on_hangup)
        url = URL(f"{self._url}?{query.decode(errors='replace')}", encoded=True)
        sent = self._session.post(url, data=body, headers=headers, allow_redirects=False)
        async with await asyncio.wait_for(sent, self._timeout) as reply:
            kept = [pair for pair in reply.raw_headers if pair[0].lower() not in _OWN_HEADERS]
            lines = b"".join(b"%s: %s\r\n" % pair for pair in kept)
            status = reply.status if 200 <= reply.status <= 599 else 500
            if reply.content_length is not None:
                caller.respond(status, lines, await reply.read())
                return
            caller.call_on_backpressure(lambda is_on: has_room.clear() if is_on else has_room.set())
            job.begin_stream(status, lines)
            async for chunk in reply.content.iter_any():
                if has_left.is_set():
                    return
                caller.send_chunk(chunk)
                await has_room.wait()
            caller.end_stream()
