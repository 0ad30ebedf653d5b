"""How each server is started."""

import os
import re

from benchmarks import environments
from benchmarks.environments import NATIVE, llama_server, program
from benchmarks.plan import (
    BARE_MODEL,
    CROSS_ENCODER,
    EARLIER,
    GENERATE,
    HERE,
    INCUMBENT,
    INCUMBENT_DEFAULTS,
    INFINITY_ONNX,
    INFINITY_TORCH,
    LITSERVE,
    LITSERVE_ASYNC,
    LLAMA,
    MODELS,
    MOSEC,
    NATIVE_LLAMA_FLOAT16,
    OURS,
    PORT,
    RAY,
    TOOLKIT,
    WORKERS,
)

# For these contenders the benchmark has written the server's script, in `servers/`.
_SCRIPTS = {
    RAY: "with_ray.py",
    MOSEC: "with_mosec.py",
    LITSERVE: "with_litserve.py",
    LITSERVE_ASYNC: "with_litserve_async.py",
    BARE_MODEL: "bare.py",
    CROSS_ENCODER: "with_cross_encoder.py",
    GENERATE: "with_generate.py",
}
_ONE_THREAD = {"OMP_NUM_THREADS": 1}  # Two workers on two cores. sageserve works this out itself.
_KEEP_FREED_MEMORY = {"MALLOC_MMAP_THRESHOLD_": 32 * 2**20, "MALLOC_TRIM_THRESHOLD_": 64 * 2**20}
_EVERYONE = {
    "CUDA_VISIBLE_DEVICES": "",
    "HF_HUB_DISABLE_PROGRESS_BARS": 1,
    "ORT_DISABLE_TELEMETRY": 1,
}
_OFFLINE = {"HF_HUB_OFFLINE": 1, "HF_HUB_DISABLE_TELEMETRY": 1, "DO_NOT_TRACK": 1}
_TUNING = re.compile(
    r"SAGEMAKER_|SAGESERVE_|TS_|RAY_|MOSEC_|INFINITY_|LLAMA_|"
    r"MALLOC_|GLIBC_|THP_|PYTHON|\w+_NUM_THREADS"
)


def is_sageserve(contender):
    return environments.of(contender) in (OURS, EARLIER)


def has_jvm(contender):
    if is_sageserve(contender):
        return not contender.endswith("-direct")
    return contender in (INCUMBENT, INCUMBENT_DEFAULTS, TOOLKIT)


def count_ports(contender, workload):
    """Some rivals have no workers, so each of their processes is a server on its own port."""
    has_no_workers = environments.of(contender) in ("infinity", "library", LLAMA, NATIVE)
    return workload.workers if has_no_workers else 1


def variables(contender, settings):
    """The caller's environment without its tuning, and with the contender's own."""
    kept = {name: value for name, value in os.environ.items() if not _TUNING.match(name)}
    path = f"{program(environments.of(contender)).parent}{os.pathsep}{os.environ['PATH']}"
    settings = {"PATH": path, **_EVERYONE, **settings}
    return kept | {name: str(value) for name, value in settings.items()}


def single_model(contender, workload, port=PORT):
    """The command and the settings that serve a workload."""
    command, settings = _single_model(contender, workload, port)
    if workload.huge_pages:
        settings["THP_MEM_ALLOC_ENABLE"] = 1
    is_left_alone = contender == INCUMBENT_DEFAULTS or is_sageserve(contender)
    if workload.tunes_malloc and not is_left_alone:
        settings |= _KEEP_FREED_MEMORY
    return command, settings


def _single_model(contender, workload, port):
    if contender in (INFINITY_TORCH, INFINITY_ONNX):
        return _infinity(contender, workload, port)
    if environments.of(contender) in (LLAMA, NATIVE):
        return _llama(contender, workload, port)
    if contender in _SCRIPTS:
        return _scripted(contender, workload, port)
    if contender == TOOLKIT:
        return _toolkit(workload, port)
    settings = {}
    if workload.workers:
        settings["SAGEMAKER_TS_MIN_WORKERS"] = workload.workers
        settings["SAGEMAKER_TS_MAX_WORKERS"] = workload.workers
    if workload.concurrency:
        settings["SAGESERVE_WORKER_CONCURRENCY"] = workload.concurrency
    if workload.share_model is not None:
        settings["SAGESERVE_SHARE_MODEL"] = workload.share_model
    if workload.batch_size:  # Also 1, since some models batch by default.
        settings["SAGEMAKER_TS_BATCH_SIZE"] = workload.batch_size
    if workload.batch_size not in (None, 1):
        settings |= {
            "SAGEMAKER_TS_MAX_BATCH_DELAY": workload.delay_ms,
            "SAGESERVE_BATCH_MODE": "concat",
        }
    return _sagemaker(contender, MODELS / workload.model, settings, port)


def multi_model(contender, folder):
    settings = {"SAGEMAKER_MULTI_MODEL": "true"}
    if not is_sageserve(contender):
        settings["TS_ENABLE_MODEL_API"] = "true"  # Without it every load answers 405.
    return _sagemaker(contender, folder, settings)


def _sagemaker(contender, base_dir, settings, port=PORT):
    settings = settings | {"SAGEMAKER_BASE_DIR": base_dir, "SAGEMAKER_BIND_TO_PORT": port}
    if not has_jvm(contender):
        settings["SAGESERVE_ENGINE"] = "direct"
    if is_sageserve(contender):
        return [program(environments.of(contender), "serve")], settings
    settings |= {  # Their usual ports would be taken by a second one.
        "TS_GRPC_INFERENCE_PORT": port + 100,
        "TS_GRPC_MANAGEMENT_PORT": port + 200,
        "TS_METRICS_ADDRESS": f"http://127.0.0.1:{port + 300}",
    }
    command = [program("incumbent"), HERE / "servers" / "incumbent.py"]
    return command, (settings | _ONE_THREAD if contender == INCUMBENT else settings)


def _toolkit(workload, port):
    return [program(TOOLKIT), HERE / "servers" / "toolkit.py"], {
        "SAGEMAKER_BASE_DIR": MODELS / workload.model,
        "SAGEMAKER_BIND_TO_PORT": port,
        "SAGEMAKER_MODEL_SERVER_WORKERS": workload.workers,
        "SAGEMAKER_CONTAINER_LOG_LEVEL": 40,
        "OMP_NUM_THREADS": WORKERS // workload.workers,
    }


def _infinity(contender, workload, port):
    engine, folder = ("optimum", "onnx") if contender == INFINITY_ONNX else ("torch", "model")
    folder = MODELS / workload.model / folder
    command = [
        *(program("infinity"), HERE / "servers" / "with_infinity.py", "v2"),
        *(f"--model-id={folder}", f"--engine={engine}", f"--batch-size={workload.batch_size}"),
        *("--device=cpu", "--dtype=float32", "--onnx-do-not-prefer-quantized"),
        *("--pooling-method=mean", "--no-bettertransformer", "--no-model-warmup"),
        *("--host=127.0.0.1", f"--port={port}", "--log-level=warning"),
    ]
    return command, _OFFLINE | {
        "INFINITY_ANONYMOUS_USAGE_STATS": 0,
        "MODEL_DIR": folder,
        "OMP_NUM_THREADS": WORKERS // workload.workers,
    }


def _llama(contender, workload, port):
    """llama-server's prompt caches are off, since the rounds repeat their prompts."""
    weights = "float16.gguf" if contender == NATIVE_LLAMA_FLOAT16 else "float32.gguf"
    command = [
        *(llama_server(contender), "--model", MODELS / workload.model / weights),
        *("--host", "127.0.0.1", "--port", str(port)),
        *("--no-cache-prompt", "--cache-ram", "0", "--offline", *workload.flags),
    ]
    return command, {"OMP_NUM_THREADS": WORKERS // workload.workers}  # For its BLAS library.


def _scripted(contender, workload, port):
    command = [program(environments.of(contender)), HERE / "servers" / _SCRIPTS[contender]]
    if contender == MOSEC:
        # Its default timeout of 3 s would refuse callers that the others keep waiting.
        command += ["--address=127.0.0.1", f"--port={port}", "--timeout=60000"]
        command += ["--log-level=warning"]
    return command, _OFFLINE | {
        "OMP_NUM_THREADS": WORKERS // workload.workers,
        "MODEL_DIR": MODELS / workload.model / "model",
        "CONTENT_TYPE": workload.content_type,
        "BATCH_SIZE": workload.batch_size,
        "BATCH_DELAY_MS": workload.delay_ms,
        "WORKERS": workload.workers,
        "PORT": port,
    }
