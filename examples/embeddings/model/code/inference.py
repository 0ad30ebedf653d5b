"""Sentence embeddings. All the sentences of a batch go through the model at once."""

import contextlib
import json
from pathlib import Path

import torch
from sagemaker_inference.errors import GenericInferenceToolkitError
from transformers import AutoModel, AutoTokenizer

LONGEST = 256  # The model was trained on no more tokens than this.


def model_fn(model_dir):
    weights = Path(model_dir, "weights")
    network = AutoModel.from_pretrained(weights).to("cuda" if torch.cuda.is_available() else "cpu")
    return AutoTokenizer.from_pretrained(weights), network


def input_fn(body, content_type):
    """Checking here, for each request apart, keeps a bad one out of the batch."""
    with contextlib.suppress(ValueError):
        match json.loads(body):
            case {"inputs": [*texts]} if texts and all(isinstance(text, str) for text in texts):
                return texts
    raise GenericInferenceToolkitError(400, 'Send {"inputs": ["a sentence", ...]}.')


@torch.inference_mode()
def batch_predict_fn(requests, model):
    tokenizer, network = model
    sentences = [sentence for request in requests for sentence in request]
    tokens = tokenizer(
        sentences, padding=True, truncation=True, max_length=LONGEST, return_tensors="pt"
    ).to(network.device)
    # Padding is masked out, so that no answer depends on who else is in the batch.
    states = network(**tokens).last_hidden_state * tokens.attention_mask.unsqueeze(-1)
    embeddings = torch.nn.functional.normalize(states.sum(dim=1))
    return list(embeddings.cpu().split([len(request) for request in requests]))
