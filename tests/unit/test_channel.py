"""Both ends of a worker's real sockets, in one process."""

import asyncio
import os
import threading

import pytest

from sageserve.protocol import frames
from sageserve.server.pool.channel import PoolEnd
from sageserve.server.pool.queue import Job
from sageserve.system.processes import memory_file
from sageserve.worker.channel import WorkerEnd, read_file


class Caller:
    is_websocket = False

    def __init__(self, body):
        self.body, self.file = body, None
        if len(body) > frames.INLINE_LIMIT:
            self.file = memory_file("test")
            os.write(self.file, body)

    def for_worker(self, number, session):
        return (
            number,
            "id",
            session,
            frames.INVOCATIONS,
            b"",
            [],
            self.body if self.file is None else None,
        )


def bodies(worker):
    requests, files = worker.receive()
    return [read_file(files.pop(0)) if body is None else body for *_, body in requests]


@pytest.fixture
def channel():
    """Runs `test(pool's end, worker's end, received)`, and sees that no descriptor is left open."""

    async def main(test):
        before, received = len(os.listdir("/proc/self/fd")), []
        pool = PoolEnd(received.append)
        fds = os.dup(pool.their_inbox.fileno()), os.dup(pool.their_stream.fileno())
        worker = WorkerEnd(*fds)
        await asyncio.wait_for(test(pool, worker, received), 60)
        pool.close()
        worker._inbox.close()
        worker._stream.close()
        assert len(os.listdir("/proc/self/fd")) <= before

    return lambda test: asyncio.run(main(test))


def test_what_the_inbox_cannot_hold_follows_in_order(channel):
    async def test(pool, worker, received):
        sent = [bytes([n]) * frames.INLINE_LIMIT for n in range(100)]
        for number, body in enumerate(sent):
            pool.send([Job(number, Caller(body))])
        assert await asyncio.to_thread(lambda: [bodies(worker)[0] for _ in sent]) == sent

    channel(test)


def test_a_batch_of_many_small_and_large_bodies_is_one_message(channel):
    async def test(pool, worker, received):
        sent = [
            bytes([n % 256]) * (frames.INLINE_LIMIT + n % 2) for n in range(2 * frames.MAX_FILES)
        ]
        jobs = [Job(number, Caller(body)) for number, body in enumerate(sent)]
        pool.send(jobs)
        assert pool.take_back() == {0}
        pool.send(jobs)  # Taking it back has cost no body.
        assert bodies(worker) == sent
        for job in jobs[1::2]:
            os.close(job.caller.file)

    channel(test)


def test_each_message_goes_to_the_worker_or_back_but_never_both(channel):
    async def test(pool, worker, received):
        ran, taken_back = [], []

        def work():
            while (number := worker.receive()[0][0][0]) != 5000:
                ran.append(number)

        (thread := threading.Thread(target=work)).start()
        for number in range(5000):
            pool.send([Job(number, Caller(b""))])
            if number % 5 == 4:
                taken_back += pool.take_back()
        pool.send([Job(5000, Caller(b""))])
        await asyncio.to_thread(thread.join)
        assert sorted(ran + taken_back) == list(range(5000))

    channel(test)


def test_frames_of_any_size_arrive_whole_and_in_order(channel):
    async def test(pool, worker, received):
        sent = [os.urandom(size) for size in (0, 1, frames.INLINE_LIMIT + 1, 3_000_000, 2)]
        for number, body in enumerate(sent):
            await asyncio.to_thread(worker.send, frames.REPLY, number, 0, 200, b"a: b\r\n", body)
        pool.poll()
        assert [(frame.number, frame.body) for frame in received] == list(enumerate(sent))
        assert all(frame.lines == b"a: b\r\n" for frame in received)

    channel(test)


@pytest.mark.parametrize("size", [0, 100, frames.INLINE_LIMIT, frames.INLINE_LIMIT + 1])
def test_frames_that_may_be_held_arrive_whole_and_in_order(channel, size):
    async def test(pool, worker, received):
        sent = [(number, bytes([number]) * (size if number % 2 else 5)) for number in range(8)]
        for number, body in sent:
            worker.send(frames.REPLY, number, 0, 200, b"a: b\r\n", body, may_hold=number < 7)
            pool.poll()
            assert sum(len(body) for _, body in sent[len(received) : number]) <= frames.INLINE_LIMIT
        assert [(frame.number, frame.body) for frame in received] == sent

    channel(test)
