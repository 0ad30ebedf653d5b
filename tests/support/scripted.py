"""A pool with a fake clock, and workers, callers and a JVM that act only when a test says so."""

import asyncio
import dataclasses
import math
from collections import deque

from sageserve.config.model import resolve
from sageserve.config.settings import Settings
from sageserve.protocol import frames, messages
from sageserve.protocol.frames import Frame
from sageserve.server.engines.direct import DirectScheduler
from sageserve.server.engines.torchserve.scheduler import TorchServeScheduler
from sageserve.server.pool.pool import Pool

DEFAULTS = resolve(Settings.read({"SAGESERVE_ENGINE": "direct"}), {}, None, cores=1, gpus=0)


class Clock:
    """A pool's `Timer`, whose time passes only in `run`."""

    def __init__(self):
        self._now, self._when = 1000.0, math.inf

    def make_timer(self, callback):
        self.callback = callback
        return self

    def now(self):
        return self._now

    def call_soon(self):
        self.call_by(self._now)

    def call_by(self, when):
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

    def __init__(self, now, is_websocket=False, size=40):
        self.size = size
        self.is_websocket = is_websocket
        self.arrived = now
        self.runs = 0
        self.runs_when_ended = None
        self.ends = []
        self.chunks = []
        self.message = None

    def call_on_hangup(self, callback):
        self.on_hangup = callback

    def call_on_backpressure(self, callback):
        self.on_backpressure = callback

    def respond(self, status, lines, body):
        assert status == 504 or body == b"%d" % id(self), "This is another caller's answer."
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
        self.inbox, self.running, self.controls = deque(), [], []
        self.unread = []  # Frames that it has written, and the pool has yet to read.
        self.is_loaded = self.is_killed = self.may_exit_by_itself = self.is_dead = False
        self._clock, self._on_frame, self._on_exit = clock, on_message, on_exit

    # The pool's side.

    def send(self, jobs):
        assert not self.is_dead
        self.inbox.append(list(jobs))

    def take_back(self):
        return {self.inbox.popleft()[0].number for _ in range(len(self.inbox))}

    def send_control(self, control, number, data=b""):
        self.controls.append(control)

    def poll(self):
        while self.unread:
            self._on_frame(self.unread.pop(0))

    def stop(self):
        self.is_killed = self.may_exit_by_itself = True

    def kill(self, show_stack):
        self.is_killed = True

    # The test's side.

    def load(self):
        self.is_loaded = True
        self.report(messages.Loaded(self.capabilities))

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

    def abort(self):
        """End the running requests as a worker does that is told that their time is up."""
        while self.running:
            self.unread.append(Frame(frames.REPLY, self.running.pop(0).number, 504, 0, 0, b"", b""))
        self.poll()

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

    def __init__(
        self,
        workers=1,
        fuses=False,
        loaded=True,
        beside=None,
        on_lost=None,
        batch_tokens=0,
        cancels=False,
        **config,
    ):
        self.clock, self.forked = Clock(), []
        self.pools = beside.pools if beside else set()
        config = {"min_workers": workers, "max_workers": workers, **config}
        config = dataclasses.replace(DEFAULTS, **config)
        self._capabilities = messages.Capabilities(
            fuses_batches=fuses or batch_tokens > 0,
            batch_tokens=batch_tokens,
            supports_cancel=cancels or config.is_concurrent or config.max_sessions > 0,
        )
        self.pool = Pool("model", config, self._fork, self.clock.make_timer, on_lost)
        self.scheduler = self._schedule()
        asyncio.run(self.scheduler.start())
        self.clock.run()
        for process in self.live if loaded else ():
            process.load()
        self.clock.run()

    @property
    def live(self):
        return [process for process in self.forked if not process.is_dead]

    def submit(self, count=1, session=None, is_websocket=False, size=40):
        """Requests that arrive together."""
        callers = [Caller(self.clock.now(), is_websocket, size) for _ in range(count)]
        for caller in callers:
            self.pool.submit(caller, session)
        self.clock.run()
        return callers

    def _schedule(self):
        return DirectScheduler(self.pool, self.pools)

    def _fork(self, gpu, on_message, on_exit):
        process = Process(len(self.forked) + 1, gpu, self.clock, on_message, on_exit)
        process.capabilities = self._capabilities
        self.forked.append(process)
        return process


class Connection:
    """Stands in for `JvmConnection`."""

    def __init__(self, index):
        self.index, self.owes_reply = index, True
        self.takes_batches = self.is_closed = False

    def reply(self):
        assert not self.is_closed
        self.owes_reply, self.takes_batches = False, True

    def close(self):
        self.is_closed = True


class Jvm:
    """Stands in for TorchServe: it is both a scheduler's `ModelHost` and its `TokenSocket`."""

    def __init__(self, clock, config):
        self.tokens = 0  # Those in its queue.
        self.connections = []
        self.room = math.inf  # How many tokens its socket takes at once.
        self.reconnects = 0
        self._clock, self._batch_size = clock, config.batch_size

    # The scheduler's side.

    async def register(self, id, layout, config, listener):
        self._listener = listener
        await self.scale(id, config.min_workers)

    async def scale(self, id, workers):
        for index in range(len(self.connections), workers):
            self._connect(index)

    async def unregister(self, id):
        pass

    def connect(self):
        pass

    def reconnect(self):
        self.reconnects += 1

    def post(self, count):
        self.tokens += min(count, self.room)
        return min(count, self.room)

    def close(self):
        pass

    # The test's side.

    @property
    def free(self):
        """The connections that it could send a batch to."""
        return [each for each in self.connections if each.takes_batches and not each.owes_reply]

    def deliver(self, is_delay_over=False):
        """Send each free connection a batch: a full one, or any once the batch delay is over."""
        for connection in self.free:
            if self.tokens >= (1 if is_delay_over else self._batch_size):
                self.send_batch(connection)
        self._clock.run()

    def send_batch(self, connection):
        size = min(self.tokens, self._batch_size)
        self.tokens -= size
        connection.owes_reply = True
        if not connection.is_closed:
            self._listener.on_batch(connection, size)

    def replace(self, connection):
        """Give up on a connection, with the batch that it was gathering, and ask for a worker."""
        if connection in self.free:
            self.tokens = max(0, self.tokens - self._batch_size)
        self.connections.remove(connection)
        self._listener.on_disconnect(connection)
        self._connect(connection.index)
        self._clock.run()

    def _connect(self, index):
        self.connections.append(Connection(index))
        self._listener.on_load(self.connections[-1], None)


class TorchServeRig(Rig):
    """A started pool under the TorchServe engine's scheduler, with a scripted JVM."""

    def _schedule(self):
        self.jvm = Jvm(self.clock, self.pool.config)
        return TorchServeScheduler(self.pool, self.jvm, self.jvm, "model", None)
