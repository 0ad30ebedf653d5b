"""A pool with a fake clock, and workers and callers that act only when a test says so."""

import asyncio
import dataclasses
import math
from collections import deque

from sageserve.config.model import resolve
from sageserve.config.settings import Settings
from sageserve.protocol import frames, messages
from sageserve.protocol.frames import Frame
from sageserve.server.engines.direct import DirectScheduler
from sageserve.server.pool.pool import Pool

DEFAULTS = resolve(Settings.read({"SAGESERVE_ENGINE": "direct"}), {}, None, cores=1, gpus=0)


class Clock:
    """Stands in for `Alarm`."""

    def __init__(self):
        self._now, self._when = 1000.0, math.inf

    def now(self):
        return self._now

    def soon(self):
        self.by(self._now)

    def by(self, when):
        self._when = min(self._when, when)

    def run(self, seconds=0):
        end = self._now + seconds
        while self._when <= end:
            # Every call takes a little time, or a deadline could be met but never passed.
            self._now, self._when = max(self._now, self._when) + 1e-7, math.inf
            self.callback()
            end = max(end, self._now)
        self._now = end


class Caller:
    """Stands in for `Exchange`. `ends` gets a status, or "hang-up"."""

    id, log_fields = "id", {}
    file = on_hangup = on_backpressure = None

    def __init__(self, now, is_websocket=False):
        self.is_websocket = is_websocket
        self.arrived = now
        self.runs = 0
        self.runs_when_ended = None
        self.ends = []
        self.chunks = []
        self.message = None

    def respond(self, status, lines, body):
        assert body == b"%d" % id(self), "This is another caller's answer."
        self._end(status)

    def begin_stream(self, status, lines):
        pass

    def send_chunk(self, chunk):
        self.chunks.append(chunk)

    def next_message(self, listener):
        pass

    def end_stream(self):
        self._end(200)

    def fail(self, error):
        self.message = str(error)
        self._end(error.status)

    def hang_up(self):
        if not self.ends:
            self.on_hangup()
            self._end("hang-up")

    def _end(self, how):
        # Nothing can reach a caller who has left, or whose request was given up and runs on.
        if self.ends not in (["hang-up"], [504]):
            self.ends.append(how)
            self.runs_when_ended = self.runs


class Process:
    def __init__(self, pid, gpu, clock, on_message, on_exit):
        self.pid, self.gpu = pid, gpu
        self.inbox, self.running, self.orders = deque(), [], []
        self.unread = []  # Frames that it has written, and the pool has yet to read.
        self.is_loaded = self.is_killed = self.is_dead = False
        self._clock, self._on_frame, self._on_exit = clock, on_message, on_exit

    # The pool's side.

    def send(self, jobs):
        assert not self.is_dead
        self.inbox.append(list(jobs))

    def take_back(self):
        return {self.inbox.popleft()[0].number for _ in range(len(self.inbox))}

    def send_control(self, order, number, data=b""):
        self.orders.append(order)

    def poll(self):
        while self.unread:
            self._on_frame(self.unread.pop(0))

    def stop(self):
        self.is_killed = True

    def kill(self, show_stack):
        self.is_killed = True

    # The test's side.

    def load(self):
        self.is_loaded = True
        capabilities = messages.Capabilities(
            fuses_batches=self.fuses_batches, supports_cancel=self.supports_cancel
        )
        self.report(messages.Loaded(capabilities))

    def report(self, report):
        self.unread.append(report)
        self.poll()

    def begin(self):
        """Take the next message, and return its callers."""
        jobs, self._began = self.inbox.popleft(), self._clock.now()
        self.running += jobs
        for job in jobs:
            job.caller.runs += 1
        return [job.caller for job in jobs]

    def accept(self):
        """Begin a WebSocket, whose hook then waits for a message."""
        self.begin()
        for kind in (frames.CHUNK, frames.RECEIVE):
            self._write(kind, self.running[-1].number, b"", self._began)

    def chunk(self):
        self._write(frames.CHUNK, self.running[0].number, b"piece", self._began)

    def answer(self, is_read=True, index=0):
        """Answer one of the running requests."""
        job = self.running.pop(index)
        self._write(frames.REPLY, job.number, b"%d" % id(job.caller), self._began, is_read)

    def serve(self, seconds=0):
        """Run the next message to its end, and return its callers."""
        callers = self.begin()
        self._clock.run(seconds)
        while self.running:
            self.answer()
        self._clock.run()
        return callers

    def die(self):
        self.poll()
        self._on_exit(1, "exited with code 1")
        self.is_dead = True
        self._clock.run()

    def _write(self, kind, number, body, began=0, is_read=True):
        self.unread.append(Frame(kind, number, 200, began, self._clock.now(), b"", body))
        if is_read:
            self.poll()


class Rig:
    """A started pool under the direct engine. Further arguments are those of `ModelConfig`."""

    def __init__(self, workers=1, joins=False, loaded=True, beside=None, **config):
        self.clock, self.forked, self._joins = Clock(), [], joins
        self.pools = beside.pools if beside else set()
        config = {"min_workers": workers, "max_workers": workers, **config}
        config = dataclasses.replace(DEFAULTS, **config)
        self.pool = Pool("model", config, self._fork, self.clock)
        self.scheduler = DirectScheduler(self.pool, self.pools)
        asyncio.run(self.scheduler.start())
        self.clock.run()
        for process in self.live if loaded else ():
            process.load()
        self.clock.run()

    @property
    def live(self):
        return [process for process in self.forked if not process.is_dead]

    def submit(self, count=1, session=None, is_websocket=False):
        """Requests that arrive together."""
        callers = [Caller(self.clock.now(), is_websocket) for _ in range(count)]
        for caller in callers:
            self.pool.submit(caller, session)
        self.clock.run()
        return callers

    def _fork(self, gpu, on_message, on_exit):
        process = Process(len(self.forked) + 1, gpu, self.clock, on_message, on_exit)
        process.fuses_batches = self._joins
        process.supports_cancel = (
            self.pool.config.is_concurrent or self.pool.config.max_sessions > 0
        )
        self.forked.append(process)
        return process
