"""Suggestions while someone types. A newer text stops the suggestion for the one before."""

import asyncio
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

NEW_TOKENS = 12
MAX_TOKENS = 256  # The end of the text is enough to go on.


def model_fn(model_dir):
    weights = Path(model_dir, "weights")
    network = AutoModelForCausalLM.from_pretrained(weights)
    network.to("cuda" if torch.cuda.is_available() else "cpu")
    return AutoTokenizer.from_pretrained(weights), network


async def stream_fn(messages, model):
    newer = asyncio.ensure_future(anext(messages, None))
    while (message := await newer) is not None:
        newer = asyncio.ensure_future(anext(messages, None))
        # SageMaker sends a part as bytes unless its DataType is UTF8.
        text = message if isinstance(message, str) else message.decode()
        replies = suggest(text, *model)
        # On a thread, so that the loop stays free for other connections.
        while not newer.done() and (reply := await asyncio.to_thread(next, replies, None)):
            yield reply


@torch.inference_mode()
def suggest(text, tokenizer, network):
    """The suggestion so far, after each of its tokens."""
    unread = tokenizer.encode(text)[-MAX_TOKENS:] or [tokenizer.bos_token_id]
    cache, tokens = None, []
    while len(tokens) < NEW_TOKENS:
        step = network(torch.tensor([unread], device=network.device), past_key_values=cache)
        cache, unread = step.past_key_values, [step.logits[0, -1].argmax().item()]
        tokens += unread
        suggestion = tokenizer.decode(tokens, skip_special_tokens=True)
        yield {"text": text, "suggestion": suggestion, "done": len(tokens) == NEW_TOKENS}
