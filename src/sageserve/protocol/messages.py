"""The reports in which a worker tells its pool about itself.

A report travels as JSON in the body of a REPORT frame. Requests and replies, which are far more
frequent, have the packed formats of `frames`.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, get_args

from sageserve.protocol.frames import INVOCATIONS

_BYTES_PER_TOKEN = 4  # The server never tokenises, and estimates tokens from a body's size.


@dataclass(frozen=True)
class Capabilities:
    """What a loaded backend can do, as data that both the executor and the pool act on."""

    # How a batch runs, as the log names it. In "loop" mode, its requests run one by one.
    batch_mode: str = "loop"
    # Whether one call of the model takes a whole batch, which the pool then sends as one message.
    fuses_batches: bool = False
    # With no batch size given, a free worker takes the waiting requests as one batch, up to about
    # this many tokens. With 0, the worker takes them singly.
    batch_tokens: int = 0
    # Whether requests that run at once share the model's calls by themselves, and need no batches.
    shares_steps: bool = False
    # Whether replies are generated text in our own formats, whose streams can carry an error.
    generates_text: bool = False
    # Whether a running request can be cancelled, so that a timeout need not cost the worker.
    supports_cancel: bool = False
    routes: Sequence[str] = (INVOCATIONS,)
    # The names of decode, predict and encode in metrics and errors. None is a step that it lacks.
    steps: Sequence[str | None] = ("input_fn", "predict_fn", "output_fn")
    hooks: Sequence[str] = ()  # The hooks that the user's script defines.
    task: str | None = None  # A Hugging Face model's task.
    dtype: str | None = None  # The type of that model's weights.
    grouping: str | None = None  # How inputs share a call of that model, in the log's words.
    example: str | None = None  # The JSON of a request that the model can answer, if one is known.

    @property
    def batch_bytes(self) -> int:
        """How many bytes of bodies make `batch_tokens`."""
        return self.batch_tokens * _BYTES_PER_TOKEN


@dataclass(frozen=True)
class Loaded:
    """The worker has loaded and warmed up its model, and takes requests from now on."""

    capabilities: Capabilities
    size: int = 0  # The worker's own memory in bytes, if the spec asks for it.


@dataclass(frozen=True)
class Failed:
    """The worker could not load its model, or can serve no further request."""

    message: str
    details: str = ""  # A traceback, for the log.
    status: int = 500  # 507 means that a resource has run out.
    # The numbers of requests that the worker had begun, and that another worker may run again.
    retry: Sequence[int] = ()


@dataclass(frozen=True)
class Warnings:
    """Warnings about the model. Every worker finds the same, so the pool logs each only once."""

    lines: Sequence[str]


@dataclass(frozen=True)
class LogLine:
    """One of our own log records. The server writes it, so a full output holds up no reply."""

    level: int
    text: str
    fields: Mapping[str, Any]


@dataclass(frozen=True)
class LoadTimes:
    """The seconds that each hook of the load has taken, by the hook's name."""

    seconds: Mapping[str, float]


# A metric's name, its kind, its labels, the value, and whether that value is a time.
Sample = tuple[str, str, Mapping[str, str], float, bool]


@dataclass(frozen=True)
class Samples:
    """The values that a script has recorded through `context.metrics`."""

    samples: Sequence[Sample]


@dataclass(frozen=True)
class WarmupStarted:
    """The worker begins a warm-up request. If it now crashes, the pool can name the file."""

    file: str


@dataclass(frozen=True)
class BatchStarted:
    """A worker that forms its own batches calls the model."""

    size: int


@dataclass(frozen=True)
class Waited:
    """Requests have spent this long waiting for the model, which does not count as their time."""

    numbers: Sequence[int]
    seconds: float


@dataclass(frozen=True)
class Usage:
    """What a request has used of a model that reads tokens."""

    input_tokens: int = 0
    generated_tokens: int = 0
    cut_inputs: int = 0

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            self.input_tokens + other.input_tokens,
            self.generated_tokens + other.generated_tokens,
            self.cut_inputs + other.cut_inputs,
        )


@dataclass(frozen=True)
class Generating:
    """The progress of a request's generation. Each report has what is new since the last."""

    sequences: int  # How many of the request's sequences are generating now.
    first_token_at: float | None  # The monotonic time of the request's first token.
    gaps: Sequence[float]  # The seconds between two tokens of a sequence.
    number: int = 0  # The pool's number for the request.


@dataclass(frozen=True)
class Shared:
    """A template has loaded the model, and can now fork workers."""


@dataclass(frozen=True)
class Unshared:
    """No worker can be forked from this template, so each must load the model for itself."""

    reason: str  # The text completes "because ...".


_AboutLoad = Loaded | Warnings | LoadTimes | WarmupStarted | Shared | Unshared
Report = _AboutLoad | Failed | LogLine | Samples | BatchStarted | Waited | Usage | Generating
_REPORTS: dict[str, type[Report]] = {kind.__name__: kind for kind in get_args(Report)}


def encode(report: object) -> bytes:
    """Write a report, or a message of `lifecycle`, as one line of JSON without the line's end."""
    return json.dumps([type(report).__name__, vars(report)], default=asdict).encode()


def decode(data: bytes) -> Report:
    """Read what `encode` has written."""
    name, fields = json.loads(data)
    if name == Loaded.__name__:
        fields["capabilities"] = Capabilities(**fields["capabilities"])
    return _REPORTS[name](**fields)
