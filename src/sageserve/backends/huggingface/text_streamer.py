"""Streams the text of a generation that transformers' own loop runs."""

import threading
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from sageserve.backends.huggingface.generation.choice import Delta
from sageserve.backends.huggingface.generation.text import StopFilter
from sageserve.errors import CallerGone


def stream_text(
    tokenizer: Any, stops: Collection[str], generate: Callable[[dict[str, Any]], None]
) -> Iterator[Delta]:
    """Yield each piece of text that comes before the first stop string.

    `generate` gets the parameters to add to its call. transformers cannot yield between tokens, so
    it runs on a thread. Closing the stream ends that thread at its next token.
    """
    from transformers import TextIteratorStreamer

    is_closed, stop_filter = threading.Event(), StopFilter(stops)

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
            yield from (Delta(stop_filter.add(text)) for text in streamer)
            result.result()
            if not stop_filter.has_stopped:
                yield Delta(stop_filter.rest())
        finally:
            is_closed.set()
