"""Real models from the Hugging Face Hub, and a comparison of results that allows for rounding."""

import functools
import io
import json
import wave
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from huggingface_hub import hf_hub_download, list_repo_files
from PIL import Image
from support.models import write_files

SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
MASKED = "distilbert/distilbert-base-uncased"
ENTITIES = "dslim/bert-base-NER"
ANSWERS = "distilbert/distilbert-base-cased-distilled-squad"
SENTENCES = "sentence-transformers/all-MiniLM-L6-v2"
GPT = "distilbert/distilgpt2"
T5 = "google-t5/t5-small"
RESNET = "microsoft/resnet-50"
WHISPER = "openai/whisper-tiny"

torch.set_num_threads(1)  # Tests run side by side, and spinning threads slow them severalfold.

IS_VERSION_4 = transformers.__version__.startswith("4.")
TEXTS = [
    "Anna loved Paris.",
    "The kettle arrived with a cracked lid, and nobody at Siemens answered.",
    "Bad.",
    "Thank you, Mr Okafor, for the quick reply: the new cable works. " * 4,
    "Größe: très bien 👍",
]
CONTEXT = "Paris is the capital of France. The Rhine flows through Cologne, which is in Germany."


@functools.cache
def downloaded(name):
    """File by file: `snapshot_download` asks for a commit's listing, which a mirror may lack."""
    for file in list_repo_files(name):
        if file.endswith((".json", ".txt", ".model")) and not file.startswith("onnx/"):
            hf_hub_download(name, file)
    return Path(hf_hub_download(name, "model.safetensors")).parent


def link_model(name, folder, files=None, without=()):
    """A folder of links to a model's files, and then `files`."""
    source = downloaded(name)
    for path in source.rglob("*"):
        relative = path.relative_to(source)
        if path.is_file() and str(relative) not in (*without, *(files or ())):
            (folder / relative).parent.mkdir(parents=True, exist_ok=True)
            (folder / relative).symlink_to(path)
    return write_files(folder, files or {})


@functools.lru_cache(maxsize=1)
def reference(task, name):
    return transformers.pipeline(task, str(downloaded(name)), device="cpu")


def assert_same(got, wanted):
    wanted = json.loads(json.dumps(wanted, default=lambda value: value.tolist()))
    assert got == _roughly(wanted)


def _roughly(value):
    if isinstance(value, dict):
        return {key: _roughly(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_roughly(item) for item in value]
    return pytest.approx(value, rel=1e-3, abs=2e-5) if isinstance(value, float) else value


def picture(seed=0):
    pixels = np.random.default_rng(seed).integers(0, 256, (6, 8, 3), dtype=np.uint8)
    return Image.fromarray(pixels).resize((80 + seed, 60))


def saved(image, kind="PNG"):
    file = io.BytesIO()
    image.save(file, kind, lossless=True)
    return file.getvalue()


def tone():
    file = io.BytesIO()
    with wave.open(file, "wb") as sound:
        sound.setparams((1, 2, 8000, 0, "NONE", ""))
        sound.writeframes((8000 * np.sin(np.arange(8000) / 3)).astype("<i2").tobytes())
    return file.getvalue()
