"""Turns a generation into a stream of events."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from sageserve.errors import CallerGone


def stream_text(tokenizer: Any, generate: Callable[[dict[str, Any]], Any]) -> Iterator[Any]:
    """Yield an event for each piece of text, and then what `generate` returns.

    `generate` gets the parameters to add to its call. transformers cannot yield between tokens, so
    it runs on a thread. Closing the stream ends that thread at its next token.
    """
    from transformers import TextIteratorStreamer

    decoding = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
    streamer = _Closable(TextIteratorStreamer(tokenizer, skip_prompt=True, **decoding))
    pieces = streamer.inner
    with ThreadPoolExecutor(1) as thread:
        result = thread.submit(generate, {"streamer": streamer})
        result.add_done_callback(lambda _: pieces.text_queue.put(pieces.stop_signal))
        try:
            yield from ({"token": {"text": text}} for text in pieces if text)
            yield result.result()
        finally:
            streamer.close()


class _Closable:
    """A streamer that raises once nobody reads it any longer."""

    def __init__(self, inner: Any) -> None:
        self.inner = inner
        self._is_closed = False

    def put(self, tokens: Any) -> None:
        if self._is_closed:
            raise CallerGone("The stream was closed.")
        self.inner.put(tokens)

    def end(self) -> None:
        self.inner.end()

    def close(self) -> None:
        self._is_closed = True
