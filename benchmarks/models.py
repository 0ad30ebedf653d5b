"""Writes the model folders, once. Beside each `model/` are requests and torch's answers to them."""

import io
import json
import math
import random
import shutil
import sys
import warnings
from functools import partial
from statistics import NormalDist

import numpy as np
import torch

from benchmarks import chat_model
from benchmarks.networks import mlp, resnet18
from benchmarks.plan import HERE, MODELS
from benchmarks.suites import adapters, multi_model

REQUESTS = 8
TEXTS = 200
PASSAGES = 32
DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
DISTILBERT_BASE = "distilbert/distilbert-base-uncased"
DISTILBERT_FILES = ["config.json", "model.safetensors", "tokenizer_config.json", "vocab.txt"]
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MINILM_FILES = ["config.json", "model.safetensors", "*token*.json", "vocab.txt"]
MINILM_ONNX = "Xenova/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
# Of uneven length, so that a batch pays for its padding as it would in use.
SENTENCES = [
    "Where is my parcel?",
    "The kettle arrived with a cracked lid.",
    "How do I change the address on an order?",
    "I was charged twice for the same train ticket last week.",
    "Please cancel my subscription at the end of this month.",
    "The app closes whenever I try to upload a photo from my phone.",
    "Could you tell me whether the blue jacket will be back in stock before winter?",
    "Thank you for the quick reply, the new cable works and the screen no longer flickers.",
]
_WAITING = """import asyncio, time, torch
{} predict_fn(data, model):
    {}(0.1)
    with torch.inference_mode():
        return model(data)
"""
WAITING = {
    "plain": _WAITING.format("def", "time.sleep"),
    "async": _WAITING.format("async def", "await asyncio.sleep"),
}
_RESNET_SCRIPT = """import networks, torch
def model_fn(model_dir):
    model = networks.resnet18()
    model.load_state_dict(torch.load(f"{model_dir}/weights.pth"))
    return model.eval()
"""


def write_cases(folder, bodies, answers):
    (folder / "requests").mkdir(parents=True)
    for number, body in enumerate(bodies):
        (folder / "requests" / str(number)).write_bytes(body)
    (folder / "answers.json").write_text(json.dumps([answer.tolist() for answer in answers]))


def as_json(tensor):
    return json.dumps(tensor.tolist()).encode()


def as_npy(tensor):
    file = io.BytesIO()
    np.save(file, tensor.numpy())
    return file.getvalue()


def write_scripted(build, shape, encode, folder, seed=0):
    torch.manual_seed(seed)
    network = build().eval()
    (folder / "model").mkdir(parents=True)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch calls TorchScript deprecated.
        torch.jit.script(network).save(str(folder / "model" / "model.pt"))
    inputs = torch.randn(REQUESTS, 1, *shape)
    with torch.no_grad():
        write_cases(folder, map(encode, inputs), map(network, inputs))


write_tiny = partial(write_scripted, partial(mlp, 32, 64, 10), [32], as_json)
write_wide = partial(write_scripted, partial(mlp, 256, 4096, 4096, 10), [256], as_json)
write_heavy = partial(write_scripted, partial(mlp, 256, *[4062] * 7, 10), [256], as_json)  # 400 MB
write_resnet = partial(write_scripted, resnet18, [3, 224, 224], as_npy)


def write_channels_last_resnet(folder):
    """sageserve would put channels last by itself. Saved so, every server has that gain."""
    write_scripted(
        lambda: resnet18().to(memory_format=torch.channels_last), [3, 224, 224], as_npy, folder
    )


def write_resnet_script(folder):
    """The same network as a Python module, which a script's model_fn builds."""
    write_resnet(folder)
    model = folder / "model"
    torch.save(torch.jit.load(model / "model.pt").state_dict(), model / "weights.pth")
    (model / "model.pt").unlink()
    (model / "code").mkdir()
    shutil.copy(HERE / "networks.py", model / "code")
    (model / "code" / "inference.py").write_text(_RESNET_SCRIPT)


def write_minilm(folder):
    from benchmarks.servers import minilm

    model = folder / "model"
    copy_from_hub(MINILM, MINILM_FILES, model / "weights")
    (model / "code").mkdir()
    shutil.copy(HERE / "servers" / "minilm.py", model / "code" / "inference.py")
    loaded = minilm.model_fn(model)
    write_cases(
        folder,
        [json.dumps({"inputs": [sentence]}).encode() for sentence in SENTENCES],
        [minilm.predict_fn([sentence], loaded) for sentence in SENTENCES],
    )


def draw_texts(max_sentences):
    chance = random.Random(0)
    counts = [chance.randint(1, max_sentences) for _ in range(TEXTS)]
    return [" ".join(chance.choices(SENTENCES, k=count)) for count in counts]


def copy_from_hub(name, patterns, folder):
    from huggingface_hub import snapshot_download

    snapshot_download(name, allow_patterns=patterns, local_dir=folder)


def write_distilbert(max_sentences, folder):
    """The answers are from lone pipeline calls."""
    from transformers import pipeline

    copy_from_hub(DISTILBERT, DISTILBERT_FILES, folder / "model")
    classify = pipeline("text-classification", str(folder / "model"))
    texts = draw_texts(max_sentences)
    results = [classify(text)[0] for text in texts]
    write_cases(
        folder,
        [json.dumps({"inputs": text}).encode() for text in texts],
        np.array([[r["score"] * (1 if r["label"] == "POSITIVE" else -1)] for r in results]),
    )


def write_embedder(max_sentences, folder):
    """The answers are from lone calls of `encode`. Infinity gets them in OpenAI's format."""
    from sentence_transformers import SentenceTransformer

    copy_from_hub(MINILM, ["*.json", "model.safetensors", "vocab.txt"], folder / "model")
    copy_from_hub(MINILM_ONNX, ["*.json", "onnx/model.onnx", "vocab.txt"], folder / "onnx")
    model, texts = SentenceTransformer(str(folder / "model")), draw_texts(max_sentences)
    vectors = [model.encode(text) for text in texts]
    for place, key in {folder: "inputs", folder / "openai": "input"}.items():
        write_cases(place, [json.dumps({key: text}).encode() for text in texts], vectors)


def write_with_prose(name, folder):
    """The texts are paragraphs of Python's own manual, since a drift needs real and varied ones."""
    from pydoc_data.topics import topics

    from transformers import AutoTokenizer

    copy_from_hub(name, ["*.json", "model.safetensors", "vocab.txt"], folder / "model")
    tokenizer = AutoTokenizer.from_pretrained(folder / "model")
    paragraphs = {" ".join(each.split()) for text in topics.values() for each in text.split("\n\n")}
    prose = [each for each in sorted(paragraphs) if each[:1].isupper() and each.endswith(".")]
    texts = [each for each in prose if 7 <= len(tokenizer(each)["input_ids"]) <= 140]
    chosen = random.Random(0).sample(texts, TEXTS)
    write_cases(folder, [json.dumps({"inputs": text}).encode() for text in chosen], [])


def write_reranker(folder):
    """The passages' lengths are log-normal, and alike in every request, which evens the work."""
    from sentence_transformers import CrossEncoder

    copy_from_hub(RERANKER, ["*.json", "model.safetensors", "vocab.txt"], folder / "model")
    model = CrossEncoder(str(folder / "model"), activation_fn=torch.nn.Sigmoid())
    lengths, chance = NormalDist(math.log(5.5), 0.45), random.Random(0)
    counts = [round(math.exp(lengths.inv_cdf((n + 0.5) / PASSAGES))) for n in range(PASSAGES)]
    bodies, answers = [], []
    for query in SENTENCES[:4] * 2:
        chance.shuffle(counts)
        texts = [" ".join(chance.choices(SENTENCES, k=count)) for count in counts]
        bodies.append(json.dumps({"query": query, "texts": texts}).encode())
        answers.append(np.log(model.predict([(query, text) for text in texts], batch_size=1)))
    write_cases(folder, bodies, answers)


def write_waiting(folder):
    """The tiny model behind a wait, as for a feature store."""
    for name, script in WAITING.items():
        write_tiny(folder / name)
        (folder / name / "model" / "code").mkdir()
        (folder / name / "model" / "code" / "inference.py").write_text(script)


def write_store(folder):
    """Every model has its own weights, so that an answer from the wrong one is seen."""
    for number in range(multi_model.TINIES):
        write_tiny(folder / "models" / f"tiny-{number}", seed=number)
    for number in range(multi_model.RESNETS):
        write_resnet(folder / "models" / f"resnet-{number}", seed=number)


def write_adapters(folder):
    """A base, LoRA adapters for it and whole models, each with its library's answers."""
    import peft
    import transformers

    transformers.logging.set_verbosity_error()  # Each load would report its new head.
    load = transformers.AutoModelForSequenceClassification.from_pretrained
    base, store = folder / "base", folder / "models"
    copy_from_hub(DISTILBERT_BASE, DISTILBERT_FILES, base)
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    for number in range(adapters.ADAPTERS):
        torch.manual_seed(number)  # Each has its own weights, so that a crossed answer is seen.
        config = peft.LoraConfig(
            task_type="SEQ_CLS", target_modules=["q_lin", "v_lin"], init_lora_weights=False
        )
        model = peft.get_peft_model(load(base, id2label={0: "NEGATIVE", 1: "POSITIVE"}), config)
        torch.nn.init.normal_(model.classifier.modules_to_save["default"].weight, std=0.2)
        place = store / f"adapter-{number}"
        model.save_pretrained(place / "model")
        model.config.save_pretrained(place / "model")
        (place / "model/model-config.yaml").write_text(f"baseModel: {adapters.FOLDER / 'base'}\n")
        write_sentiments(model.eval(), tokenizer, place, number)
    for number in range(adapters.WHOLE_MODELS):
        place = store / f"whole-{number}"
        copy_from_hub(DISTILBERT, DISTILBERT_FILES, place / "model")
        write_sentiments(load(place / "model"), tokenizer, place, number)


@torch.no_grad()
def write_sentiments(model, tokenizer, folder, shift):
    """Texts of 1 to 30 sentences, with the signed scores that `replies.numbers` reads."""
    texts = [" ".join((SENTENCES * 12)[shift : shift + n]) for n in (1, 1, 1, 2, 3, 5, 10, 30)]
    logits = [model(**tokenizer(text, return_tensors="pt")).logits for text in texts]
    scores = torch.cat(logits).softmax(1).numpy()
    signed = np.where(scores[:, 1:] > 0.5, scores[:, 1:], -scores[:, :1])
    write_cases(folder, [json.dumps({"inputs": text}).encode() for text in texts], signed)


WRITERS = {
    "tiny": write_tiny,
    "wide": write_wide,
    "heavy": write_heavy,
    "resnet": write_channels_last_resnet,
    "resnet-script": write_resnet_script,
    "embed-prose": partial(write_with_prose, MINILM),
    "classify-prose": partial(write_with_prose, DISTILBERT),
    "minilm": write_minilm,
    "short-texts": partial(write_distilbert, 1),
    "mixed-texts": partial(write_distilbert, 10),
    "embed-short": partial(write_embedder, 1),
    "embed-mixed": partial(write_embedder, 10),
    "rerank": write_reranker,
    "waiting": write_waiting,
    "store": write_store,
    "adapters": write_adapters,
    "chat": chat_model.write,
}


def write(name):
    print(f"Writing {MODELS / name}", file=sys.stderr)
    unfinished = MODELS / f"{name}.unfinished"
    shutil.rmtree(unfinished, ignore_errors=True)
    WRITERS[name](unfinished)
    unfinished.rename(MODELS / name)
