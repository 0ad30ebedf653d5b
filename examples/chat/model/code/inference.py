"""A chat. Its session keeps the attention cache, so a turn reads only the new message."""

import contextlib
import json
from pathlib import Path

import torch
from sagemaker_inference.errors import GenericInferenceToolkitError
from transformers import AutoModelForCausalLM, AutoTokenizer

MAX_NEW_TOKENS = 64
MAX_TOKENS = 2048  # In a whole chat. This bounds the memory of a session.


def model_fn(model_dir):
    weights = Path(model_dir, "weights")
    network = AutoModelForCausalLM.from_pretrained(weights).float()
    network.to("cuda" if torch.cuda.is_available() else "cpu")
    return AutoTokenizer.from_pretrained(weights), network


def input_fn(body, content_type, context):
    if context.session is None:
        raise GenericInferenceToolkitError(400, "Send NEW_SESSION or an id as the SessionId.")
    with contextlib.suppress(ValueError):
        match json.loads(body):
            case {"text": str(text)}:
                return text
    raise GenericInferenceToolkitError(400, 'Send {"text": "your message"}.')


def predict_fn(text, model, context):
    (tokenizer, network), session = model, context.session
    chat = [*session.get("chat", []), {"role": "user", "content": text}]
    tokens = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
    if len(tokens) + MAX_NEW_TOKENS > MAX_TOKENS:
        raise GenericInferenceToolkitError(400, "The chat is too long. Open a new session.")

    # Taken out, so that a turn that fails cannot leave half of itself in the cache.
    cached, cache = session.pop("cache", ([], None))
    if tokens[: len(cached)] != cached:  # The last answer's text can split into other tokens.
        cached, cache = [], None
    prompt = torch.tensor([tokens], device=network.device)
    result = network.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        past_key_values=cache,
        max_new_tokens=MAX_NEW_TOKENS,
        do_sample=False,
        return_dict_in_generate=True,
    )
    whole = result.sequences[0].tolist()
    answer = tokenizer.decode(whole[len(tokens) :], skip_special_tokens=True)
    session["chat"] = [*chat, {"role": "assistant", "content": answer}]
    session["cache"] = whole[:-1], result.past_key_values  # The model has yet to read the last.
    return {"text": answer, "cached": len(cached), "read": len(tokens) - len(cached)}
