"""A contender that generates text: its start, and the turns that are timed on it."""

import itertools
import time
from concurrent.futures import ThreadPoolExecutor
from statistics import median

from benchmarks import contenders
from benchmarks.chat_client import GenerateReply, OpenAIReply, read_prompts
from benchmarks.plan import GENERATE, NEW_TOKENS, Failed
from benchmarks.server import Server

_WARM_UP_TOKENS = 4
_LONE_PROMPTS = 2  # In each turn.
_SETTLE_SECONDS = 0.5  # By then the last turn's threads have stopped spinning.


class ChatServer:
    """Starts the contender's processes, which end with `stack`. `ports` yields free ones."""

    def __init__(self, stack, contender, workload, ports):
        self._contender = contender
        self._reply = GenerateReply if contender == GENERATE else OpenAIReply
        self._prompts = read_prompts()
        self._servers = {}
        for port in itertools.islice(ports, contenders.count_ports(contender, workload)):
            start = contenders.single_model(contender, workload, port)
            self._servers[port] = stack.enter_context(Server(contender, *start))
        self._port = min(self._servers)

    def warm_up(self, callers):
        """Wait for the server, and check it. Rounding may change a few answers, but not most."""
        for port, server in self._servers.items():
            server.wait_for(lambda port=port: self._reply(port, self._prompts[0], 1).read())
        replies = self._ask_together(self._prompts[:callers], _WARM_UP_TOKENS)
        wrong = [reply.text for reply in replies if not reply.agrees()]
        if len(wrong) > callers / 2:
            raise Failed(f"{self._contender} does not answer as `generate` does: {wrong}")

    def time_turn(self, callers, number=0):
        """Time the round with this number.

        A crowd sends at once, and the turn lasts until the last caller has its answer. A lone
        caller sends one request after another, with other prompts in each round.
        """
        time.sleep(_SETTLE_SECONDS)
        if callers > 1:
            return _figures(self._ask_together(self._prompts[:callers], NEW_TOKENS))
        places = range(number * _LONE_PROMPTS, (number + 1) * _LONE_PROMPTS)
        prompts = [self._prompts[place % len(self._prompts)] for place in places]
        return _figures([self._reply(self._port, each, NEW_TOKENS).read() for each in prompts])

    def _ask_together(self, prompts, max_tokens):
        ports = itertools.cycle(self._servers)
        replies = [self._reply(next(ports), prompt, max_tokens) for prompt in prompts]
        with ThreadPoolExecutor(len(replies)) as pool:
            return list(pool.map(self._reply.read, replies))


def _figures(replies):
    seconds = max(reply.ended for reply in replies) - min(reply.sent for reply in replies)
    figures = {"rate": sum(reply.tokens for reply in replies) / seconds}
    if firsts := [reply.times[0] - reply.sent for reply in replies if reply.times]:
        figures["first_ms"] = 1000 * median(firsts)
    return figures | {"texts": len(replies), "agreeing": sum(reply.agrees() for reply in replies)}
