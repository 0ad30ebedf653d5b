"""How each server is started."""

import os
import re

from benchmarks.environments import program
from benchmarks.plan import (
    BASELINE,
    BATCH_DELAY_MS,
    DEFAULTS,
    HERE,
    LIMIT,
    MODELS,
    OURS,
    PORT,
    WORKERS,
)

SERVERS = [OURS, BASELINE, DEFAULTS, "mosec", "litserve"]
ONE_THREAD = {"OMP_NUM_THREADS": 1}  # Two workers on two cores. sageserve works this out itself.

_EVERYONE = {"CUDA_VISIBLE_DEVICES": "", "HF_HUB_DISABLE_PROGRESS_BARS": 1}
_TUNING = re.compile(r"SAGEMAKER_|SAGESERVE_|TS_|MOSEC_|MALLOC_|PYTHON|\w+_NUM_THREADS")


def environment_of(contender):
    return "mosec" if contender == LIMIT else contender.partition("-")[0]


def has_jvm(contender):
    return environment_of(contender) in (OURS, "incumbent")


def variables(contender, settings):
    """The caller's environment without its tuning, and with the contender's own."""
    kept = {name: value for name, value in os.environ.items() if not _TUNING.match(name)}
    path = f"{program(environment_of(contender)).parent}{os.pathsep}{os.environ['PATH']}"
    settings = {"PATH": path, **_EVERYONE, **settings}
    return kept | {name: str(value) for name, value in settings.items()}


def single_model(contender, workload):
    """The command and the settings that serve a workload."""
    if not has_jvm(contender):
        return _peer(contender, workload)
    settings = {"SAGEMAKER_TS_MIN_WORKERS": WORKERS, "SAGEMAKER_TS_MAX_WORKERS": WORKERS}
    if workload.batch_size > 1:
        settings |= {
            "SAGEMAKER_TS_BATCH_SIZE": workload.batch_size,
            "SAGEMAKER_TS_MAX_BATCH_DELAY": BATCH_DELAY_MS,
            "SAGESERVE_BATCH_MODE": "concat",
        }
    return _sagemaker(contender, MODELS / workload.model, settings)


def multi_model(contender):
    settings = {"SAGEMAKER_MULTI_MODEL": "true"}
    if contender != OURS:
        settings["TS_ENABLE_MODEL_API"] = "true"  # Without it every load answers 405.
    return _sagemaker(contender, MODELS / "store", settings)


def _sagemaker(contender, base_dir, settings):
    settings = settings | {"SAGEMAKER_BASE_DIR": base_dir, "SAGEMAKER_BIND_TO_PORT": PORT}
    if contender == OURS:
        return [program(OURS, "serve")], settings
    command = [program("incumbent"), HERE / "servers" / "incumbent.py"]
    return command, (settings | ONE_THREAD if contender == BASELINE else settings)


def _peer(contender, workload):
    script = "bare.py" if contender == LIMIT else f"with_{contender}.py"
    command = [program(environment_of(contender)), HERE / "servers" / script]
    if contender == "mosec":
        # Its default timeout of 3 s would refuse callers that the others keep waiting.
        command += ["--address=127.0.0.1", f"--port={PORT}", "--timeout=60000"]
        command += ["--log-level=warning"]
    return command, ONE_THREAD | {
        "MODEL_DIR": MODELS / workload.model / "model",
        "CONTENT_TYPE": workload.content_type,
        "BATCH_SIZE": workload.batch_size,
        "BATCH_DELAY_MS": BATCH_DELAY_MS,
        "WORKERS": WORKERS,
        "PORT": PORT,
    }
