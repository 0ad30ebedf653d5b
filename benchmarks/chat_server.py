"""A contender that generates text: its start, and the turns that are timed on it."""

import contextlib
import itertools
import time
from concurrent.futures import ThreadPoolExecutor
from statistics import median

from benchmarks import contenders
from benchmarks.chat_client import EndlessReply, OpenAIReply, ToolkitReply, read_prompts
from benchmarks.plan import CHAT_CALLERS, EARLIER, GENERATE, NEW_TOKENS, Failed
from benchmarks.server import Server

_WARM_UP_TOKENS = 4
_LONE_PROMPTS = 2  # In each turn.
_LEAD_TOKENS = 8  # A stream has sent so many when the long prompt comes.
_STREAM_TOKENS = 900  # Far more than a stream gets to while the long prompt is read.
_SETTLE_SECONDS = 0.5  # By then the last turn's threads have stopped spinning.


class ChatServer:
    """Starts the contender's processes, which end with `stack`. `ports` yields free ones."""

    def __init__(self, stack, contender, workload, ports):
        self._contender = contender
        self._reply = ToolkitReply if contender in (EARLIER, GENERATE) else OpenAIReply
        self._prompts, self._long_prompt = read_prompts()
        self._servers = {}
        for port in itertools.islice(ports, contenders.count_ports(contender, workload)):
            start = contenders.single_model(contender, workload, port)
            self._servers[port] = stack.enter_context(Server(contender, *start))
        self._port = min(self._servers)

    def warm_up(self, callers):
        """Rounding may change a few answers, but a server that begins most wrongly is broken."""
        for port, server in self._servers.items():
            server.wait_for(lambda port=port: self._reply(port, self._prompts[0], 1).read())
        replies = self._ask_together(self._prompts[:callers], _WARM_UP_TOKENS)
        wrong = [reply.text for reply in replies if not reply.agrees()]
        if len(wrong) > callers / 2:
            raise Failed(f"{self._contender} does not answer as `generate` does: {wrong}")

    def time_crowd(self, _round=0):
        """All callers send at once, and the turn lasts until the last one has its answer."""
        time.sleep(_SETTLE_SECONDS)
        return _figures(self._ask_together(self._prompts[:CHAT_CALLERS], NEW_TOKENS))

    def time_lone(self, number=0):
        """One request after another. Each round has its own prompts."""
        time.sleep(_SETTLE_SECONDS)
        places = range(number * _LONE_PROMPTS, (number + 1) * _LONE_PROMPTS)
        prompts = [self._prompts[place % len(self._prompts)] for place in places]
        return _figures([self._reply(self._port, each, NEW_TOKENS).read() for each in prompts])

    def time_long_prompt(self, number):
        """The long prompt alone, and then while another caller's stream runs."""
        time.sleep(_SETTLE_SECONDS)
        alone = self._reply(self._port, self._long_prompt, 1).read()
        stream, beside = self._interrupt(self._prompts[number % len(self._prompts)])
        gaps = [later - earlier for earlier, later in itertools.pairwise(stream.times)]
        longest, own_time = max(gaps[_LEAD_TOKENS - 1 :]), alone.ended - alone.sent
        return _agreement([alone, beside, stream]) | {
            "alone_ms": 1000 * own_time,
            "beside_ms": 1000 * (beside.ended - beside.sent),
            "usual_gap_ms": 1000 * median(gaps[: _LEAD_TOKENS - 1]),
            "longest_gap_ms": 1000 * longest,
            "gap_share": longest / own_time,
        }

    def _interrupt(self, prompt):
        """A stream, up to its first piece after the long prompt's answer, and that answer."""
        stream = EndlessReply(self._port, prompt, _STREAM_TOKENS)
        with ThreadPoolExecutor(1) as pool, contextlib.closing(stream.pieces()) as pieces:
            for _ in itertools.islice(pieces, _LEAD_TOKENS):
                pass
            long = pool.submit(self._reply(self._port, self._long_prompt, 1).read)
            for _ in pieces:
                if long.done():
                    return stream, long.result()
        raise Failed(f"The stream of {self._contender} ended before the long prompt's answer.")

    def _ask_together(self, prompts, max_tokens):
        ports = itertools.cycle(self._servers)
        replies = [self._reply(next(ports), prompt, max_tokens) for prompt in prompts]
        with ThreadPoolExecutor(len(replies)) as pool:
            return list(pool.map(self._reply.read, replies))


def _agreement(replies):
    return {"texts": len(replies), "agreeing": sum(reply.agrees() for reply in replies)}


def _figures(replies):
    seconds = max(reply.ended for reply in replies) - min(reply.sent for reply in replies)
    figures = {"rate": sum(reply.tokens for reply in replies) / seconds}
    if firsts := [reply.times[0] - reply.sent for reply in replies if reply.times]:
        figures["first_ms"] = 1000 * median(firsts)
    return figures | _agreement(replies)
