"""Mutation fuzzing of the parsers outside the codecs: HTTP, TorchServe's frames and properties.

Usage: python scripts/fuzz_protocols.py [SECONDS_EACH] [SEED]
"""

import asyncio
import contextlib
import random
import sys
import tempfile
import time
from pathlib import Path

from ts.protocol.otf_message_handler import create_predict_response

from sageserve.config import properties
from sageserve.config.user import UserConfig
from sageserve.errors import SageserveError, SettingError
from sageserve.server.engines.torchserve import connection
from sageserve.server.gateway.body import BodyLimits
from sageserve.server.gateway.connection import Connection, GatewayState
from sageserve.system.descriptors import Descriptors
from sageserve.worker.intermediate import read_chunks

TOKENS = [b"\r\n", b"\\", b"\\u", b"\xff\xff\xff\xff", b"\x7f\xff\xff\xff", b"$$", b"{", b"[" * 999]


def mutate(rng, sample):
    data = bytearray(sample)
    for _ in range(rng.randrange(1, 5)):
        at, other = rng.randrange(len(data) + 1), rng.randrange(len(sample))
        pieces = [b"", rng.randbytes(1), rng.choice(TOKENS), sample[other : other + 40]]
        data[at : at + rng.choice([0, 1, 4, 20])] = rng.choice(pieces)
    return bytes(data)


class Echo:
    """Both the routes behind a connection and the transport in front of it."""

    def __init__(self):
        self.written = b""
        self.is_paused = self.is_aborted = False

    def handle(self, exchange):
        exchange.respond(200, b"", b"%d" % exchange.body.size)

    def write(self, data):
        self.written += data

    def get_write_buffer_size(self):
        return 0

    def pause_reading(self):
        self.is_paused = True

    def resume_reading(self):
        self.is_paused = False

    def abort(self):
        self.is_aborted = True

    def __getattr__(self, name):
        return lambda *args: None


def http(rng, data):
    asyncio.run(converse(rng, data))


async def converse(rng, data):
    echo, limits = Echo(), BodyLimits(10_000, 20_000, Descriptors())
    connection = Connection(GatewayState(echo, limits, 1, False))
    connection.connection_made(echo)
    step = rng.choice([1, 7, 10_000])
    for at in range(0, len(data), step):
        connection.data_received(data[at : at + step])
        while echo.is_paused:  # The connection works through the rest in later turns of the loop.
            await asyncio.sleep(0)
    connection.connection_lost(None)
    assert b"HTTP/1.1 500" not in echo.written and not echo.is_aborted
    assert limits.free == 20_000


def batch(rng, data):
    connection.read_command(data)


def intermediate(rng, data):
    with contextlib.suppress(SageserveError, UnicodeDecodeError):
        read_chunks(data)


def config(rng, data):
    with tempfile.NamedTemporaryFile() as file, contextlib.suppress(SettingError):
        Path(file.name).write_bytes(data)
        user = UserConfig.read({"TS_CONFIG_FILE": file.name, "A": "1"})
        user.model_block("m")
        assert properties.loads(properties.dumps(user.properties)) == user.properties


def fields(*values):
    return b"".join(b"\xff" * 4 if v is None else len(v).to_bytes(4, "big") + v for v in values)


SAMPLES = {
    http: b"POST /a?b HTTP/1.1\r\nExpect: 100-continue\r\nContent-Length: 2\r\n\r\nab"
    b"POST / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n2;x\r\nab\r\n0\r\nT: 1\r\n\r\n"
    b"POST / HTTP/1.1\r\nConnection: upgrade\r\nUpgrade: h2c\r\nContent-Length: 1\r\n\r\na"
    b"HEAD / HTTP/1.0\r\nConnection: keep-alive\r\n\r\nCONNECT a:1 HTTP/1.1\r\n\r\n",
    batch: b"I" + fields(b"id", b"name", b"value", None, b"body", b"", b"data", None, None),
    intermediate: bytes(create_predict_response(["a", b"b"], {0: "x", 1: "y"}, "ok", 200)),
    config: b'# c\na\\ b = \\u00e9$$A$$\nmodels={"m": {"1": {\\\n "batchSize": 2}}}\r\nc:\\ud83d\n',
}


def main(seconds=15, seed=0):
    rng = random.Random(seed)
    for target, sample in SAMPLES.items():
        cases, deadline = 0, time.monotonic() + seconds
        while (began := time.monotonic()) < deadline:
            data = mutate(rng, sample)
            try:
                target(rng, data)
                assert time.monotonic() - began < 5, "too slow"
            except Exception:
                print(f"{target.__name__} fails on {data!r}")
                raise
            cases += 1
        print(f"{target.__name__}: {cases} cases")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
