"""The gain of `sageserve optimize`, by its own report, which times each candidate as served."""

import json
import subprocess
import tempfile
from functools import partial
from pathlib import Path

from benchmarks import contenders, markdown
from benchmarks.environments import program
from benchmarks.plan import BATCH_DELAY_MS, JSON, MODELS, NPY, OURS, Failed, Step

_CONCAT = ["--batch-size=16", f"--batch-delay={BATCH_DELAY_MS}", "--batch-mode=concat"]
# Each workload's model, the type of its requests, and further options.
_CASES = {
    "optimize-resnet": ("resnet", NPY, []),
    "optimize-wide": ("wide", JSON, ["--workers=2", *_CONCAT]),
    "optimize-script": ("resnet-script", NPY, []),
    "optimize-minilm": ("embed-prose", JSON, ["--int8"]),
    "optimize-distilbert": ("classify-prose", JSON, ["--int8"]),
}
_BUDGET_SECONDS = 3600
_NOTHING_FASTER = 5


def steps(plan):
    for name, case in _CASES.items():
        yield Step(name, [OURS], case[0], partial(_measure, *case))


def _measure(model, content_type, options):
    folder = MODELS / model
    with tempfile.TemporaryDirectory() as temp:
        command = [
            *(program(OURS, "sageserve"), "optimize", folder / "model", "--json", *options),
            *("--input", folder / "requests", "--content-type", content_type),
            *("--output", Path(temp, "output"), f"--budget={_BUDGET_SECONDS}"),
        ]
        environment = contenders.variables(OURS, {})
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode not in (0, _NOTHING_FASTER):
        raise Failed(done.stderr[-2000:])
    return json.loads(done.stdout)


def tables(results):
    rows = [
        [name.removeprefix("optimize-"), *_cells(candidate, report)]
        for name, report in results.items()
        for candidate in report["candidates"]
        if candidate["speed"]
    ]
    heads = ["Workload", "Candidate", "Under load", "A lone caller", "Memory", "Largest difference"]
    yield markdown.table("Optimized models", heads, rows)


def _cells(candidate, report):
    memory = candidate["memory_bytes"] / report["original"]["memory_bytes"]
    ratios = (candidate["speed"], candidate["lone_speed"], memory)
    drift = candidate["drift"]
    difference = f"{drift['largest_error']:.1g}"
    if "int8" in candidate["name"] and drift["cosine"] is not None:
        difference += f", cosine {drift['cosine']:.3f}"
    if "int8" in candidate["name"] and drift["same_top_label"] is not None:
        difference += f", {drift['same_top_label']:.1%} same label"
    name = candidate["name"] + (" (written)" if report["written"] == candidate["name"] else "")
    return [name, *map(markdown.times, ratios), difference]
