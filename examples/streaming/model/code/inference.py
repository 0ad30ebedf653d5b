"""Greedy text generation. `output_fn` returns a generator, so each token is sent at once."""

import contextlib
import json
from pathlib import Path

import torch
from sagemaker_inference.errors import GenericInferenceToolkitError
from transformers import AutoModelForCausalLM, AutoTokenizer

MAX_NEW_TOKENS = 256


def model_fn(model_dir):
    weights = Path(model_dir, "weights")
    network = AutoModelForCausalLM.from_pretrained(weights)
    network.to("cuda" if torch.cuda.is_available() else "cpu")
    return AutoTokenizer.from_pretrained(weights), network


def input_fn(body, content_type):
    with contextlib.suppress(ValueError):
        match json.loads(body):
            case {"prompt": str(prompt), "max_new_tokens": int(count)}:
                if prompt and 1 <= count <= MAX_NEW_TOKENS:
                    return prompt, count
    raise GenericInferenceToolkitError(
        400, f'Send {{"prompt": "some text", "max_new_tokens": 1 to {MAX_NEW_TOKENS}}}.'
    )


@torch.inference_mode()
def predict_fn(request, model):
    """Generation stops with this generator, which is closed when the caller hangs up."""
    (prompt, count), (tokenizer, network) = request, model
    unread = tokenizer.encode(prompt)[count - network.config.n_positions :]
    cache, unsent = None, []
    for _ in range(count):
        step = network(torch.tensor([unread], device=network.device), past_key_values=cache)
        token = step.logits[0, -1].argmax().item()
        if token == tokenizer.eos_token_id:
            break
        cache, unread = step.past_key_values, [token]
        unsent.append(token)
        # A character can span tokens, and decodes to U+FFFD until it is whole.
        if not (text := tokenizer.decode(unsent)).endswith("\ufffd"):
            yield text
            unsent.clear()
    if unsent:
        yield tokenizer.decode(unsent)


def output_fn(texts, accept):
    # A line each, since SageMaker may split or join chunks on their way.
    return (json.dumps({"text": text}) + "\n" for text in texts), "application/jsonlines"
