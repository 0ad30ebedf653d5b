"""MiniLM's inference script. Every server runs these functions.

The incumbent has no hook that takes a batch, so it calls `predict_fn` for each request of one.
"""

import json
from pathlib import Path

import torch
from transformers import AutoModel, AutoTokenizer


def model_fn(model_dir):
    weights = Path(model_dir, "weights")
    return AutoTokenizer.from_pretrained(weights), AutoModel.from_pretrained(weights)


def input_fn(body, content_type):
    return json.loads(body)["inputs"]


@torch.inference_mode()
def predict_fn(sentences, model):
    tokenizer, network = model
    tokens = tokenizer(sentences, padding=True, return_tensors="pt")
    states = network(**tokens).last_hidden_state * tokens.attention_mask.unsqueeze(-1)
    return torch.nn.functional.normalize(states.sum(dim=1))


def batch_predict_fn(requests, model):
    embeddings = predict_fn([sentence for request in requests for sentence in request], model)
    return list(embeddings.split([len(request) for request in requests]))
