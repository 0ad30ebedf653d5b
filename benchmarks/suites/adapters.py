"""Many LoRA adapters on one DistilBERT: what a load takes, and every answer against peft's."""

import contextlib
import json
import shutil
import time
from functools import partial
from statistics import median

from benchmarks import contenders, markdown
from benchmarks.client import Caller, call
from benchmarks.plan import DIRECT, EARLIER, JSON, MODELS, OURS
from benchmarks.server import Server

ADAPTERS = 50
FOLDER = MODELS / "adapters"
BASE = "distilbert/distilbert-base-uncased"
PRELOAD = {"SAGESERVE_TOOLKIT": "huggingface"}
# Each entrant's contender and settings. The speed-ups are over the first that has run.
ENTRANTS = {
    "Earlier commit": (EARLIER, {}),
    "No preload": (OURS, {}),
    "Preload": (OURS, PRELOAD),
    "Preload, direct engine": (DIRECT, PRELOAD),
}
_WHOLE_MODELS = 4
_SENTENCES_IN_TEXTS = (1, 1, 1, 2, 3, 5, 10, 30)
_IDLE_SECONDS = 5  # By then a worker has given back what its requests have freed.


def measurements(plan):
    for label, (contender, settings) in ENTRANTS.items():
        if contender != EARLIER or plan.commit:
            workload = "preloaded" if settings else "not-preloaded"
            yield workload, contender, "adapters", partial(_loads, label, plan)
    yield "many-adapters", OURS, "adapters", _crowd


def write(folder):
    """Write the base, the adapters and whole models, each with its library's answers."""
    import numpy as np
    import peft
    import torch
    import transformers
    from huggingface_hub import hf_hub_download

    from benchmarks.models import DISTILBERT, SENTENCES, write_cases

    def fetch(name, target):
        target.mkdir(parents=True)
        for file in ("config.json", "model.safetensors", "tokenizer_config.json", "vocab.txt"):
            shutil.copy(hf_hub_download(name, file), target / file)
        return target

    def write_answers(model, place, shift):
        texts = [" ".join((SENTENCES * 12)[shift : shift + n]) for n in _SENTENCES_IN_TEXTS]
        with torch.no_grad():
            logits = [model(**tokenizer(text, return_tensors="pt")).logits for text in texts]
        scores = torch.cat(logits).softmax(1).numpy()
        signed = np.where(scores[:, 1:] > 0.5, scores[:, 1:], -scores[:, :1])
        write_cases(place, [json.dumps({"inputs": text}).encode() for text in texts], signed)

    load = transformers.AutoModelForSequenceClassification.from_pretrained
    base, store = fetch(BASE, folder / "base"), folder / "models"
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    for number in range(ADAPTERS):
        torch.manual_seed(number)  # Each has its own weights, so that a crossed answer is seen.
        config = peft.LoraConfig(
            task_type="SEQ_CLS", target_modules=["q_lin", "v_lin"], init_lora_weights=False
        )
        model = peft.get_peft_model(load(base, id2label={0: "NEGATIVE", 1: "POSITIVE"}), config)
        torch.nn.init.normal_(model.classifier.modules_to_save["default"].weight, std=0.2)
        place = store / f"adapter-{number}"
        model.save_pretrained(place / "model")
        model.config.save_pretrained(place / "model")
        (place / "model" / "model-config.yaml").write_text(f"baseModel: {FOLDER / 'base'}\n")
        write_answers(model.eval(), place, number)
    for number in range(_WHOLE_MODELS):
        place = store / f"whole-{number}"
        write_answers(load(fetch(DISTILBERT, place / "model")), place, number)


@contextlib.contextmanager
def _endpoint(contender, settings):
    command, usual = contenders.multi_model(contender)
    with Server(contender, command, usual | settings | {"SAGEMAKER_BASE_DIR": FOLDER}) as server:
        yield server, server.wait_for(partial(call, "GET", "/ping"))


def _caller(name):
    return Caller(FOLDER / "models" / name, JSON, f"/models/{name}/invoke")


def _load(name):
    """Seconds from asking for a load until the model's first right answer."""
    caller, url, began = _caller(name), FOLDER / "models" / name / "model", time.perf_counter()
    call("POST", "/models", json.dumps({"model_name": name, "url": str(url)}))
    caller.ask()
    return time.perf_counter() - began


def _loads(label, plan):
    """The earlier commit may serve no adapters, so it gets only whole models."""
    contender, settings = ENTRANTS[label]
    count = min(plan.repeats, _WHOLE_MODELS - 1)
    with _endpoint(contender, settings) as (_, start):
        _load("whole-0")  # The first load also reads the libraries from the disk.
        figures = {"start_s": [start], "whole_s": [_load(f"whole-{n + 1}") for n in range(count)]}
        if contender != EARLIER:
            figures["adapter_s"] = [_load(f"adapter-{n}") for n in range(count)]
    return figures


def _crowd():
    names = [f"adapter-{number}" for number in range(ADAPTERS)]

    def ask_all(some):
        for caller in map(_caller, some):
            for number in range(len(_SENTENCES_IN_TEXTS)):
                caller.ask(number)
        time.sleep(_IDLE_SECONDS)
        return server.pss_mb()

    with _endpoint(OURS, PRELOAD) as (server, _):
        _load(names[0])
        one = ask_all(names[:1])
        seconds = [_load(name) for name in names[1:]]
        loaded = server.pss_mb()
        used = ask_all(names[1:])
        for name in names[::2]:
            call("DELETE", f"/models/{name}")
        for name in names[1::2]:
            _caller(name).ask()
    return {
        "load_s": seconds,
        "one_mb": [one],
        "all_mb": [used],
        "further_loaded_mb": [(loaded - one) / len(seconds)],
        "further_used_mb": [(used - one) / len(seconds)],
    }


def tables(results):
    rows, slowest = [], {}
    for label, (contender, settings) in ENTRANTS.items():
        if figures := results.get(("preloaded" if settings else "not-preloaded", contender)):
            rows.append([label, markdown.spread(figures["start_s"])])
            for kind in ("whole_s", "adapter_s"):
                seconds = figures.get(kind)
                gain = seconds and slowest.setdefault(kind, median(seconds)) / median(seconds)
                rows[-1] += [markdown.spread(seconds), f"{gain:.1f}" if gain else markdown.MISSING]
    heads = ["Server", "Start, s", "Whole model, s", "Speed-up", "Adapter, s", "Speed-up"]
    yield markdown.table("DistilBERT on a multi-model endpoint: load to first answer", heads, rows)
    if crowd := results.get(("many-adapters", OURS)):
        columns = {
            "load_s": "Load, s",
            "one_mb": "PSS with one, MB",
            "all_mb": "With all, MB",
            "further_loaded_mb": "Each further one, MB",
            "further_used_mb": "After requests, MB",
        }
        yield markdown.table(
            f"{len(crowd['load_s']) + 1} adapters on one base, all answering as peft does",
            list(columns.values()),
            [[markdown.spread(crowd[name]) for name in columns]],
        )
