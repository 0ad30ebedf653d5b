"""Generated text, piece by piece."""

import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from sageserve.backends.huggingface.turns import Turns
from sageserve.errors import BadRequest

_TASKS = ("text-generation", "text2text-generation", "summarization", "translation")


def stream_text(
    pipeline: Any, inputs: Any, parameters: dict[str, Any], turns: Turns
) -> Iterator[Any]:
    """An event for each piece, and then the whole result."""
    if not str(getattr(pipeline, "task", "")).startswith(_TASKS):
        raise BadRequest('Only generated text can be streamed. Leave out "stream".')
    is_chat = isinstance(inputs, list) and isinstance(inputs[0], dict)
    if not (isinstance(inputs, str) or is_chat) or parameters.get("num_return_sequences", 1) != 1:
        raise BadRequest("A stream is one text for one prompt or chat. Send each by itself.")
    from transformers import StoppingCriteriaList, TextIteratorStreamer

    streamer = TextIteratorStreamer(
        pipeline.tokenizer, skip_prompt=True, skip_special_tokens=True,
        clean_up_tokenization_spaces=False,
    )  # fmt: skip
    stop, can_pause = threading.Event(), not _keeps_cache_on_model(pipeline, parameters)

    def generate() -> Any:
        with turns:
            return pipeline(inputs, **keywords)

    def is_stopped(tokens: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
        if can_pause:
            turns.give_way()
        return torch.full((len(tokens),), stop.is_set(), device=tokens.device)

    # A beam search knows its text only at its end.
    keywords = {"num_beams": 1, **parameters, "streamer": streamer}
    keywords["stopping_criteria"] = StoppingCriteriaList([is_stopped])
    # `generate` has no way to pause, so it needs a thread.
    with ThreadPoolExecutor(1) as thread:
        result = thread.submit(generate)
        result.add_done_callback(lambda _: streamer.text_queue.put(streamer.stop_signal))
        try:
            yield from ({"token": {"text": text}} for text in streamer if text)
            yield result.result()[0]
        finally:
            stop.set()


def _keeps_cache_on_model(pipeline: Any, parameters: dict[str, Any]) -> bool:
    """Another call between two tokens would then overwrite it."""
    configs = [getattr(each, "generation_config", None) for each in (pipeline, pipeline.model)]
    kinds = [getattr(config, "cache_implementation", None) for config in configs]
    is_chosen = "cache_implementation" in str(parameters)  # Also within `generate_kwargs`.
    return is_chosen or any(kinds) or getattr(pipeline.model, "_is_stateful", False)
