"""What is measured, and where its files are."""

from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).resolve().parent
WORK = HERE / ".work"
MODELS = WORK / "models"

PORT = 8080  # Always free, since the benchmark has a network namespace to itself.
WORKERS = 2
CONNECTIONS = 32
BATCH_DELAY_MS = 10
CHAT_CALLERS = 16
NEW_TOKENS = 64
LONG_PROMPT_TOKENS = 1000

JSON = "application/json"
NPY = "application/x-npy"

OURS = "sageserve"
DIRECT = "sageserve-direct"
EARLIER = "earlier"  # Another commit of sageserve, with its default engine.
EARLIER_DIRECT = "earlier-direct"
BASELINE = "incumbent-best"
DEFAULTS = "incumbent-defaults"
TOOLKIT = "toolkit"  # AWS's, for Hugging Face models.
INFINITY_TORCH = "infinity-torch"
INFINITY_ONNX = "infinity-onnx"
LIBRARY = "library"  # sentence-transformers.
LIMIT = "limit"
LLAMA = "llama"  # The environment of the next two.
LLAMA_FLOAT32 = "llama-float32"
LLAMA_FLOAT16 = "llama-float16"
GENERATE = "generate"  # transformers' own.


class Failed(Exception):
    """A measurement that cannot be trusted, so none is recorded."""


@dataclass(frozen=True)
class Workload:
    model: str
    batch_size: int | None = 1  # None leaves it to sageserve.
    content_type: str = JSON
    jvm_warm_up_runs: int = 1
    delay_ms: int | None = BATCH_DELAY_MS  # None leaves it to the direct engine.
    workers: int | None = WORKERS  # None leaves it to sageserve.
    concurrency: int | None = None
    share_model: bool | None = None  # None leaves it to sageserve.
    tunes_malloc: bool = True  # For the others, as sageserve does for itself.
    huge_pages: bool = False  # For all. Without them, the speed of large weights differs by start.
    flags: tuple[str, ...] = ()  # For llama-server.


NO_SETTINGS = {"workers": None, "batch_size": None}  # For a `Workload` of sageserve's.

# With a tiny model the server is all that is timed, so a JVM needs longer to compile its hot paths.
WORKLOADS = {
    "tiny": Workload("tiny", jvm_warm_up_runs=4),
    "tiny-batch": Workload("tiny", batch_size=16, jvm_warm_up_runs=4),
    "wide-batch": Workload("wide", batch_size=16, huge_pages=True),
    "wide-batch-1ms": Workload("wide", batch_size=16, delay_ms=1, huge_pages=True),
    "resnet": Workload("resnet", content_type=NPY),
    "minilm-batch": Workload("minilm", batch_size=16),
}


@dataclass(frozen=True)
class Plan:
    """The command line's choices. `None` means all."""

    only: list[str] | None = None
    workloads: list[str] | None = None
    seconds: int = 3
    repeats: int = 3
    commit: str | None = None  # For the contender EARLIER.
    latency: bool = True

    def includes(self, workload, contenders):
        return (not self.workloads or workload in self.workloads) and (
            not self.only or not set(contenders.split("+")).isdisjoint(self.only)
        )
