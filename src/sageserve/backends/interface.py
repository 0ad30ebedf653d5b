"""The interface between a worker and a model.

A backend turns requests into replies in three steps: `decode`, `predict` and `encode`. It knows
nothing of the pool, the engine or sockets. The executor calls it, and recovers from its failures.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from sageserve.backends.request import Reply, Request
from sageserve.backends.snapshot import Snapshot
from sageserve.config.model import MODEL_NAME
from sageserve.config.settings import Settings
from sageserve.errors import BadRequest
from sageserve.protocol.messages import Capabilities


@dataclass(frozen=True)
class Failure:
    """What `predict` gives in place of a prediction, for an input that has failed by itself.

    A bare exception would not do, since a script's predict_fn may return one to its output_fn.
    """

    error: Exception


class Tables(NamedTuple):
    """The bodies of several requests, decoded in one piece and joined along their first axis."""

    data: Any
    rows: list[int]  # How many of the rows belong to each request.
    reply_type: str  # The JSON type that all of the requests accept.


class Runtime(NamedTuple):
    """What computes a model's `forward` in torch's place. That `forward` has it as `runtime`."""

    # A runtime that rounds to 8 bits magnifies the tiny changes that padding makes.
    is_exact: bool = True


class Backend(ABC):
    """A loaded model with its way to read requests and write replies.

    Any method may raise. A `SageserveError` gives the caller its status and message, and any other
    exception gives a 500. With concurrency, several threads call a backend at once.
    """

    capabilities = Capabilities()
    # The warning for a user who asks for batches, if this backend's inputs must never be joined.
    unfused_warning: str | None = None
    # Whether a waiting input must be copied, because `decode` may write the next into its memory.
    reuses_inputs = False
    # Whether a batch's predictions must be copied before `encode`, because that may call the model
    # or send the whole buffer behind a prediction.
    needs_own_predictions = False

    @abstractmethod
    def decode(self, request: Request) -> Any:
        """Turn a request into an input of `predict`."""

    @abstractmethod
    def predict(self, inputs: list[Any]) -> Sequence[Any]:
        """Return a prediction or a `Failure` for each input. An iterator is a streamed prediction.

        There is only one input unless `capabilities.fuses_batches` is true. If a call with several
        raises, the executor decodes their requests again and runs them in smaller calls.
        """

    @abstractmethod
    def encode(self, request: Request, prediction: Any) -> Reply:
        """Turn a prediction into its request's reply, usually through `request.reply`."""

    # The remaining methods are optional.

    def check_accept(self, request: Request) -> None:  # noqa: B027
        """Refuse a request whose reply `encode` could not write, before any work is done on it."""

    def group(self, inputs: dict[Request, Any]) -> Iterator[dict[Request, Any]]:
        """Divide a batch into calls of `predict`. Each group runs before the next is asked for."""
        yield inputs

    def fast_path(self, requests: list[Request]) -> Callable[[], Sequence[Any]] | None:
        """Decode a whole batch at once, if that is quicker, and return its call of the model.

        The call gives what `predict` would, or the finished replies. With None, the requests take
        the usual steps.
        """
        return None

    def decode_tables(self, requests: list[Request]) -> Tables | None:
        """Decode requests in one piece, if they are tables that `encode` would answer in JSON."""
        return None

    def snapshot(self, request: Request, value: Any) -> Snapshot:
        """Copy an input or a prediction that is used only after the model has run again."""
        return Snapshot(value)

    def run_websocket(self, request: Request, messages: Iterator[str | bytes]) -> Iterator[Any]:
        """Yield the messages to send on a WebSocket. The capabilities must list that route."""
        raise NotImplementedError

    def close(self) -> None:  # noqa: B027
        """Release what would outlive the model. Only a process that goes on has to call it."""


@dataclass(frozen=True)
class ModelSetup:
    """What a `ModelBackend` is told about its model."""

    model_dir: Path
    settings: Settings
    gpu_id: int | None = None
    batch_size: int = 1
    script: ModuleType | None = None
    hooks: Collection[str] = ()  # The names of the hooks that the script defines.
    adapter_base: Path | None = None  # The base of an adapter that has come without one.
    memory_per_copy: int | None = None  # The bytes that there are for each copy of the model.
    workers_per_copy: int = 1  # So many workers may share one copy.
    may_batch_by_default: bool = False  # The backend may ask for batches, by its `batch_tokens`.
    public_name: str = MODEL_NAME  # What replies in OpenAI's format call the model.
    # A backend passes its model to this once the model is in its place, and before any call. It may
    # replace the `forward` of the model's module, as for a folder from `sageserve optimize`.
    replace_forward: Callable[[Any], None] = lambda model: None

    def has_hook(self, *names: str) -> bool:
        """Whether the script defines any of these hooks."""
        return any(name in self.hooks for name in names)

    @property
    def script_predicts(self) -> bool:
        """Whether the script calls the model itself, so that the backend's `predict` never runs."""
        return self.has_hook("predict_fn", "batch_predict_fn", "transform_fn")


class ModelBackend(Backend):
    """A backend for one kind of model. A script's hooks can override its load and its steps."""

    def __init__(self, setup: ModelSetup, model: Any) -> None:
        """Take the model from `load_model`, or from the script's model_fn."""
        self.setup = setup
        self.model = model

    @staticmethod
    @abstractmethod
    def recognizes(setup: ModelSetup) -> bool:
        """Whether this backend should serve the model. The first backend to say so does."""

    @staticmethod
    @abstractmethod
    def load_model(setup: ModelSetup) -> Any:
        """Load the model from its folder. This is the default model_fn."""


class Lines(list[Any]):
    """An input made of records, each like a request of its own, or the predictions for those.

    A script's predict_fn and output_fn are called once for each record.
    """

    def map(self, predict: Callable[[Any], Any]) -> "Lines":
        """Return the prediction for each record. A refusal names the record at fault."""
        results = Lines()
        for number, record in enumerate(self, 1):
            try:
                result = predict(record)
                if isinstance(result, Exception):  # batch_predict_fn fails one input this way.
                    raise result
            except BadRequest as error:
                raise BadRequest(f"Record {number}: {error}") from error.__cause__
            if isinstance(result, Iterator):
                raise BadRequest("JSON Lines cannot be streamed. Send one record as JSON.")
            results.append(result)
        return results


def by_record(inputs: list[Any], predict: Callable[[list[Any]], Iterable[Any]]) -> list[Any]:
    """Call `predict` once on the records of all inputs, and return each input's predictions."""
    records = [each for data in inputs for each in (data if type(data) is Lines else [data])]
    results = iter(predict(records))
    return [
        data.map(lambda _: next(results)) if type(data) is Lines else next(results)
        for data in inputs
    ]
