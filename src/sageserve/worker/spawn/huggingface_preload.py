"""Importing in the fork server what Hugging Face loads need, which is nearly all of their time.

`import transformers` alone gains nothing, since it is lazy. The full imports depend on what else is
installed, and some of that starts CUDA or threads. So they are first tried in a fork, and the
fork server repeats only those that have done no harm there.
"""

import contextlib
import importlib
import importlib.util
import os
import pkgutil
from collections.abc import Callable, Iterable

from sageserve.system import processes
from sageserve.worker.spawn import forking

# These packages read variables, or look for optional packages, as they are imported.
PACKAGES = ("accelerate", "huggingface_hub", "peft", "safetensors", "tokenizers", "transformers")

_BACKEND = "sageserve.backends.huggingface"
_TRIAL_SECONDS = 120
_PIPELINES = (
    "feature_extraction", "fill_mask", "text_classification", "text_generation",
    "token_classification", "zero_shot_classification",
)  # fmt: skip
# A load of any other kind of model imports that kind's modules itself.
_MODELS = (
    "albert", "bart", "bert", "deberta_v2", "distilbert", "electra", "gpt2", "llama", "modernbert",
    "mpnet", "qwen2", "qwen3", "roberta", "t5", "xlm_roberta",
)  # fmt: skip


def preload() -> list[str]:
    """Import as much as is installed and safe to fork after, and return a warning for the rest."""
    steps = {name: step for name, step in _STEPS.items() if importlib.util.find_spec(name)}
    if "transformers" not in steps:
        return []
    faults = _try_in_fork(steps.values())
    for (name, step), fault in zip(steps.items(), faults, strict=False):
        if fault:
            return [f"{name} is not preloaded, since its import {fault}. Each load imports it."]
        step()
    return []


def _import_transformers() -> None:
    importlib.import_module("transformers.pipelines")
    _import_optional(f"transformers.pipelines.{name}" for name in _PIPELINES)
    for model in _MODELS:
        parts = (f"modeling_{model}", f"tokenization_{model}", f"tokenization_{model}_fast")
        _import_optional(f"transformers.models.{model}.{part}" for part in parts)
    with contextlib.suppress(ImportError, AttributeError):
        # transformers 5 compiles a thousand patterns at its first load, which is half of that load.
        conversions = importlib.import_module("transformers.conversion_mapping")
        conversions.get_checkpoint_conversion_mapping("bert")
    modules = pkgutil.walk_packages(importlib.import_module(_BACKEND).__path__, f"{_BACKEND}.")
    # The aliases are imported under AWS's names, and only by scripts.
    _import_optional(each.name for each in modules if ".aliases." not in each.name)


def _import_peft() -> None:
    importlib.import_module("peft")
    _import_optional(["peft.utils.transformers_weight_conversion"])


_STEPS = {"transformers": _import_transformers, "peft": _import_peft}


def _import_optional(names: Iterable[str]) -> None:
    """Import modules that a version may lack. A load that needs one reports its failure."""
    for name in names:
        with contextlib.suppress(Exception):
            importlib.import_module(name)


def _try_in_fork(steps: Iterable[Callable[[], None]]) -> list[str]:
    """Take the steps in a fork until one has a fault. Return each step's fault, or "" for none."""
    with open(processes.memory_file("trial"), "w+", buffering=1) as report:

        def work() -> None:
            for output in (1, 2):  # The real imports will print the same.
                os.dup2(os.open(os.devnull, os.O_WRONLY), output)
            before = forking.try_as_worker()
            for step in steps:
                print(fault := _fault_of(step, before), file=report)
                if fault:
                    return

        forking.probe(work, _TRIAL_SECONDS)
        report.seek(0)
        return [*report.read().splitlines(), f"crashes, or takes over {_TRIAL_SECONDS} s"]


def _fault_of(step: Callable[[], None], before: int) -> str:
    """Take a step, and say what it does to later forks. `before` is an earlier fork's code."""
    threads = forking.thread_ids()
    try:
        step()
    except Exception as error:
        return f"fails ({type(error).__name__}: {' '.join(str(error).split()):.300})"
    outcome = forking.try_as_worker()
    if outcome not in (forking.HAS_CUDA, forking.LACKS_CUDA):
        return "runs a parallel tensor operation"
    if before == forking.HAS_CUDA and outcome == forking.LACKS_CUDA:
        return "starts CUDA"
    return "starts threads" if forking.thread_ids() - threads else ""
