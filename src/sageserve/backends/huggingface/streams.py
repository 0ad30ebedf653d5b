"""Turns a generation into a stream of events."""

import threading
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

    is_closed = threading.Event()

    class StoppableStreamer(TextIteratorStreamer):  # type: ignore[misc]
        def put(self, tokens: Any) -> None:
            if is_closed.is_set():
                raise CallerGone("The stream was closed.")
            super().put(tokens)

    decoding = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
    streamer = StoppableStreamer(tokenizer, skip_prompt=True, **decoding)
    with ThreadPoolExecutor(1) as thread:
        result = thread.submit(generate, {"streamer": streamer})
        result.add_done_callback(lambda _: streamer.text_queue.put(streamer.stop_signal))
        try:
            yield from ({"token": {"text": text}} for text in streamer if text)
            yield result.result()
        finally:
            is_closed.set()
