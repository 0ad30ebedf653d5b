"""Greedy chat requests, with the time at which each piece of their answers comes."""

import contextlib
import http.client
import json
from dataclasses import dataclass, field
from time import perf_counter

from benchmarks.client import NoAnswer
from benchmarks.plan import JSON, MODELS, Failed

_TIMEOUT = 300


@dataclass(frozen=True)
class Prompt:
    messages: list
    text: str  # The messages in the model's chat template.
    tokens: int
    answer: str  # From `generate`.


def read_prompts():
    return [Prompt(**each) for each in json.loads((MODELS / "chat" / "prompts.json").read_text())]


@dataclass
class Reply:
    """One request and its answer. A subclass has one format's `_body` and `_take`."""

    port: int
    prompt: Prompt
    max_tokens: int
    sent: float = 0
    ended: float = 0
    times: list = field(default_factory=list)  # When each piece of text came.
    text: str = ""
    tokens: int = 0

    def read(self):
        """Send the request, and read its answer to the end."""
        self.sent = perf_counter()
        for event in _events(self.port, self.path, self._body()):
            if piece := self._take(event):
                self.text += piece
                self.times.append(perf_counter())
        self.ended = perf_counter()
        if not self.tokens:
            raise Failed(f"A stream ended with no count of its tokens, after {self.text!r}.")
        return self

    def agrees(self):
        """Whether the text is `generate`'s, as far as both go if their limits differ."""
        ours, theirs = self.text.strip(), self.prompt.answer.strip()
        if self.tokens < self.max_tokens:
            return False  # No answer of `generate`'s ends early.
        return bool(ours) and (ours.startswith(theirs) or theirs.startswith(ours))


class OpenAIReply(Reply):
    path = "/v1/chat/completions"

    def _body(self):
        return {
            "model": "chat",
            "messages": self.prompt.messages,
            "max_tokens": self.max_tokens,
            "temperature": 0,
            "stream": True,
            "stream_options": {"include_usage": True},
        }

    def _take(self, event):
        if usage := event.get("usage"):
            cached = usage.get("prompt_tokens_details", {}).get("cached_tokens", 0)
            if usage["prompt_tokens"] != self.prompt.tokens or cached:
                raise Failed(f"The server did not read just {self.prompt.tokens} tokens: {usage}")
            self.tokens = usage["completion_tokens"]
        return "".join(choice["delta"].get("content") or "" for choice in event["choices"])


class GenerateReply(Reply):
    """The reply of `servers/with_generate.py`, which comes whole, with as many tokens as asked."""

    path = "/invocations"

    def _body(self):
        counts = {"min_new_tokens": self.max_tokens, "max_new_tokens": self.max_tokens}
        parameters = {"do_sample": False, **counts}
        return {"inputs": self.prompt.text, "parameters": parameters}

    def _take(self, event):
        self.text = event["generated_text"].removeprefix(self.prompt.text)
        self.tokens = self.max_tokens
        return ""


def _events(port, path, body):
    """The records of a reply in JSON Lines or server-sent events."""
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=_TIMEOUT)
    try:
        with contextlib.closing(connection):
            connection.request("POST", path, json.dumps(body).encode(), {"Content-Type": JSON})
            with connection.getresponse() as response:
                if response.status != 200:
                    raise NoAnswer(f"{path} answered {response.status}: {response.read(500)}")
                for line in response:
                    if (line := line.removeprefix(b"data:").strip()).startswith(b"{"):
                        if "error" in (event := json.loads(line)):
                            raise Failed(f"A stream failed: {line[:500]}")
                        yield event
    except (OSError, http.client.HTTPException) as error:
        raise NoAnswer(f"POST {path}: {error!r}") from None
