"""What is measured, and where its files are."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).resolve().parent
WORK = (HERE / ".work").resolve()  # It may be a link, and environments record their own paths.
MODELS = WORK / "models"

PORT = 8080  # Always free, since the benchmark has a network namespace to itself.
WORKERS = 2
CONNECTIONS = 32
BATCH_DELAY_MS = 10
CHAT_CALLERS = 16
NEW_TOKENS = 64

JSON = "application/json"
NPY = "application/x-npy"

# The contenders. A name begins with that of its environment.
OURS = "sageserve"
DIRECT = "sageserve-direct"
EARLIER = "earlier"  # Another commit of sageserve, with its default engine.
EARLIER_DIRECT = "earlier-direct"
INCUMBENT = "incumbent-best"
INCUMBENT_DEFAULTS = "incumbent-defaults"
RAY = "ray"
MOSEC = "mosec"
LITSERVE = "litserve"
LITSERVE_ASYNC = "litserve-async"
BARE_MODEL = "mosec-bare"  # No server. It only borrows mosec's environment.
TOOLKIT = "toolkit"  # AWS's toolkit for Hugging Face models.
INFINITY_TORCH = "infinity-torch"
INFINITY_ONNX = "infinity-onnx"
CROSS_ENCODER = "library-crossencoder"
GENERATE = "library-generate"
LLAMA = "llama"  # conda-forge's build of llama-server.
NATIVE_LLAMA = "native-llama"  # The build that LLAMA_SERVER names.
NATIVE_LLAMA_FLOAT16 = "native-llama-float16"

ENGINES = {OURS: "TorchServe engine", DIRECT: "Direct engine"}
TITLES = ENGINES | {
    EARLIER: "Earlier, TorchServe",
    EARLIER_DIRECT: "Earlier, direct",
    INCUMBENT: "AWS's PyTorch toolkit",
    RAY: "Ray Serve",
    MOSEC: "mosec",
    LITSERVE: "LitServe",
    BARE_MODEL: "No server",
}


class Failed(Exception):
    """A measurement that cannot be trusted, so none is recorded."""


@dataclass(frozen=True)
class Workload:
    """A model and the way to serve it. A field that is None is left to sageserve."""

    model: str
    batch_size: int | None = 1
    content_type: str = JSON
    jvm_warm_up_runs: int = 1
    delay_ms: int = BATCH_DELAY_MS
    workers: int | None = WORKERS
    concurrency: int | None = None
    share_model: bool | None = None
    tunes_malloc: bool = True  # The others get the thresholds that sageserve sets for itself.
    huge_pages: bool = False  # Without them, the speed of large weights differs by start.
    flags: tuple[str, ...] = ()  # For llama-server.


NO_SETTINGS = {"workers": None, "batch_size": None}  # For a `Workload` of sageserve's.

# With a tiny model the server is all that is timed, so a JVM needs longer to compile its hot paths.
WORKLOADS = {
    "tiny": Workload("tiny", jvm_warm_up_runs=4),
    "tiny-batch": Workload("tiny", batch_size=16, jvm_warm_up_runs=4),
    "wide-batch": Workload("wide", batch_size=16, huge_pages=True),
    "resnet": Workload("resnet", content_type=NPY),
    "minilm-batch": Workload("minilm", batch_size=16),
}


@dataclass(frozen=True)
class Plan:
    """The command line's choices."""

    only: list[str] | None = None  # None means all contenders.
    seconds: int = 3
    repeats: int = 3
    commit: str | None = None  # For the contenders EARLIER and EARLIER_DIRECT.

    @property
    def starts(self):
        """How often servers are started anew. A process can be slow for as long as it lives."""
        return min(self.repeats, 2)

    def select(self, contenders):
        """Those of these contenders that are to be measured."""
        return [each for each in contenders if not self.only or each in self.only]


@dataclass(frozen=True)
class Step:
    """One workload of a suite. All of its contenders are measured together."""

    workload: str
    contenders: list[str]
    model: str  # The folder in MODELS that it needs.
    measure: Callable[[], dict]
