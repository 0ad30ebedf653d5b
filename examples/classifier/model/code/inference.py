"""Names the shape of each wave. The defaults load model.pt, and decode and encode."""

import torch

SHAPES = ("sine", "square", "sawtooth")


def predict_fn(waves, model):
    with torch.inference_mode():
        confidences, indexes = model(torch.atleast_2d(waves).float()).softmax(dim=1).max(dim=1)
    return [
        {"shape": SHAPES[index], "confidence": round(confidence, 3)}
        for index, confidence in zip(indexes.tolist(), confidences.tolist(), strict=True)
    ]
