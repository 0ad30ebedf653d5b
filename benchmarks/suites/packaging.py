"""Time to archive 1 GB of weights."""

import subprocess
import tarfile
import tempfile
import time
import zipfile
from functools import partial
from pathlib import Path

from benchmarks import contenders, markdown
from benchmarks.environments import program
from benchmarks.plan import BASELINE, MODELS, OURS, WORK, Failed

MODEL = MODELS / "large" / "model"
WEIGHTS = MODEL / "weights.bin"
_PACKAGE = [program(OURS, "sageserve"), "package", MODEL, "--output"]
_ARCHIVER = [
    *(program("incumbent", "torch-model-archiver"), "--model-name=model", "--version=1"),
    *(f"--serialized-file={MODEL / 'model.pt'}", f"--extra-files={WEIGHTS}"),
    "--handler=image_classifier",
]
# The incumbent has no command for this, so the tools that its users run stand under its name.
TOOLS = {
    ("tar.gz", OURS): ("sageserve package", [*_PACKAGE, "model.tar.gz"]),
    ("tar.gz", BASELINE): ("tar czf", ["tar", "czf", "model.tar.gz", "-C", MODEL, "."]),
    ("mar", OURS): ("sageserve package", [*_PACKAGE, "model.mar"]),
    ("mar", BASELINE): ("torch-model-archiver", _ARCHIVER),
}
_ENOUGH_SECONDS = 15  # A tool that takes this long varies too little to be worth repeating.


def measurements(plan):
    for suffix, contender in TOOLS:
        yield suffix, contender, "large", partial(_package, suffix, contender, plan)


def _package(suffix, contender, plan):
    _, command = TOOLS[suffix, contender]
    with WEIGHTS.open("rb") as file:  # Every tool finds the weights in the page cache.
        while file.read(2**24):
            pass
    times = []
    while len(times) < plan.repeats and sum(times) < _ENOUGH_SECONDS:
        with tempfile.TemporaryDirectory(dir=WORK) as folder:
            variables = contenders.variables(contender, {})
            began = time.perf_counter()
            done = subprocess.run(
                command, cwd=folder, env=variables, capture_output=True, text=True
            )
            times.append(time.perf_counter() - began)
            if done.returncode:
                raise Failed(f"{command[0]} ended with {done.returncode}:\n{done.stderr}")
            archive = Path(folder, f"model.{suffix}")
            size = archive.stat().st_size
            if len(times) == 1 and WEIGHTS.stat().st_size not in _member_sizes(archive):
                raise Failed(f"{archive.name} lacks the weights.")
    return {"seconds": times, "size_mb": [size / 1e6]}


def _member_sizes(archive):
    if archive.suffix == ".mar":
        with zipfile.ZipFile(archive) as file:
            return [member.file_size for member in file.infolist()]
    with tarfile.open(archive) as file:
        return [member.size for member in file]


def tables(results):
    rows = [
        [key[0], f"`{tool}`", *(markdown.spread(figures[name]) for name in ("seconds", "size_mb"))]
        for key, (tool, _) in TOOLS.items()
        if (figures := results.get(key))
    ]
    yield markdown.table("Packaging 1 GB", ["Format", "Tool", "Seconds", "Size, MB"], rows)
