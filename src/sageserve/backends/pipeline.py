"""A loaded model with its decode, predict and encode steps: the user's hooks, or the defaults."""

import time
from collections.abc import AsyncIterable, Callable, Iterable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from sageserve.backends import concat
from sageserve.backends import context as scope
from sageserve.backends.failures import failure
from sageserve.backends.huggingface.backend import HuggingFaceBackend, is_for_huggingface
from sageserve.backends.huggingface.bodies import Lines
from sageserve.backends.pytorch.backend import PyTorchBackend
from sageserve.backends.pytorch.predict import unwrapped
from sageserve.backends.pytorch.shape_errors import wrong_shape
from sageserve.backends.pytorch.training_mode import training_mode_warnings
from sageserve.backends.replies import as_lines, make_reply
from sageserve.backends.request import DECODE, ENCODE, PREDICT, WAIT, Reply, Request, focus
from sageserve.backends.script.event_loop import EventLoop
from sageserve.backends.script.hooks import find_hooks, warnings_about
from sageserve.backends.snapshot import Snapshot
from sageserve.config.settings import Settings
from sageserve.errors import BadRequest, SageserveError

_TEXT_TYPES = ("application/json", "text/csv")
_MAX_MEMBERS = 200  # A larger dict is a lookup table, which is too slow to list for each request.


class Pipeline:
    def __init__(self, script: ModuleType | None, context: Any, options: Settings) -> None:
        self.context = context
        scope.add_session_names(context, script)
        self._loop = EventLoop(context)
        self.hooks = find_hooks(script, context, self._loop)
        self.warnings = list(warnings_about(script)) if script else []
        if options.csv_columns and not self.hooks.keys().isdisjoint(("input_fn", "transform_fn")):
            self.warnings.append("csvColumns has no effect, since the script reads bodies itself.")
        self._default_accept = options.default_accept
        self._options = options
        self._script = script
        self._user: dict[str, Any] = {name: hook.call for name, hook in self.hooks.items()}
        self._model: Any = None
        self.load_seconds: dict[str, float] = {}  # By hook.
        self.model_warnings: list[str] = []  # Unlike `warnings`, they are known after the load.
        self._batch_sizes_seen: set[int] = set()  # Sizes that batch_predict_fn's result has had.
        # A transform_fn has all three steps, so what we do around it counts as its own.
        is_whole = "transform_fn" in self.hooks
        self.decoding, self.encoding = (PREDICT, PREDICT) if is_whole else (DECODE, ENCODE)

    def load(self) -> None:
        user, model_dir = self._user, self.context.system_properties["model_dir"]
        if "pre_model_fn" in user:
            self._timed("pre_model_fn", user["pre_model_fn"], model_dir)
        # Only now, since pre_model_fn may have fetched the model's files.
        is_huggingface = is_for_huggingface(Path(model_dir), self._options, self._script)
        kind = HuggingFaceBackend if is_huggingface else PyTorchBackend
        self._defaults = kind(self._options, self.context.system_properties["gpu_id"])
        self._model = self._timed("model_fn", user.get("model_fn", self._defaults.load), model_dir)
        self._defaults.bind(
            self._model,
            default_predict=user.keys().isdisjoint(
                ("predict_fn", "batch_predict_fn", "transform_fn")
            ),
            default_loader="model_fn" not in user,
        )
        if "model_warmup_fn" in user:
            self._timed("model_warmup_fn", user["model_warmup_fn"], model_dir, self._model)
        if "model_fn" in user:
            self.model_warnings = training_mode_warnings(self._model)
        if self._script is None:  # So nobody will ask for the module, or add a hook to it.
            self._model = unwrapped(self._model)
        self._loop.end_load()

    def close(self) -> None:
        self._loop.close()

    def _timed(self, name: str, hook: Callable[..., Any], *arguments: Any) -> Any:
        began = time.perf_counter()
        result = hook(*arguments)
        self.load_seconds[name] = time.perf_counter() - began
        return result

    @property
    def steps(self) -> list[str | None]:
        """The hook behind each step of a request, be it the script's or a default one."""
        if "transform_fn" in self.hooks:
            return [None, "transform_fn", None]
        predict = "batch_predict_fn" if "batch_predict_fn" in self.hooks else "predict_fn"
        return ["input_fn", predict, "output_fn"]

    @property
    def plain_codecs(self) -> PyTorchBackend | None:
        """The defaults, if they both decode and encode tensors."""
        is_plain = self._user.keys().isdisjoint(("input_fn", "output_fn", "transform_fn"))
        return self._defaults if is_plain and isinstance(self._defaults, PyTorchBackend) else None

    @property
    def huggingface(self) -> HuggingFaceBackend | None:
        return self._defaults if isinstance(self._defaults, HuggingFaceBackend) else None

    def run_alone(self, request: Request) -> Reply:
        try:
            data = self.decode(request)
            request.body = b""  # Only a batch is ever run again.
            request.begin(PREDICT)
            data = self.predict(data)  # One name, so that the input is let go.
            request.begin(self.encoding)
            return self.encode(request, data)
        except Exception as error:
            return failure(request, error)

    def decode(self, request: Request) -> Any:
        focus(self.context, [request], self.decoding)
        if "transform_fn" in self._user:
            return _body(request), request.content_type, self.accept_of(request)
        if "output_fn" not in self._user:
            self._defaults.check_accept(self.accept_of(request))
        if input_fn := self._user.get("input_fn"):
            return input_fn(_body(request), request.content_type)
        data = self._defaults.decode(request.body, request.content_type)
        request.is_one_record = self._defaults.is_one_record(request.body, request.content_type)
        return data

    def predict(self, data: Any) -> Any:
        if predict_fn := self._user.get("predict_fn"):
            if type(data) is Lines:
                return data.map(lambda record: self._copy_record(predict_fn(record, self._model)))
            return predict_fn(data, self._model)
        if transform_fn := self._user.get("transform_fn"):
            return transform_fn(self._model, *data)
        try:
            return self._defaults.predict(data, self._model)
        except Exception as error:
            # With no hook in between, the shape is the caller's doing.
            if "input_fn" not in self._user and (refusal := wrong_shape(data, error)):
                raise refusal from error
            raise

    def predict_each(self, inputs: list[Any]) -> Any:
        """A prediction for each request's data. The records of JSON Lines count singly."""
        if Lines not in map(type, inputs):
            return self._predict_records(inputs, len(inputs))
        if len(inputs) == 1 and "batch_predict_fn" not in self._user:
            return [self.predict(inputs[0])]
        records = [each for data in inputs for each in (data if type(data) is Lines else [data])]
        results = iter(self._predict_records(records, len(inputs)))
        return [
            data.map(lambda _: next(results)) if type(data) is Lines else next(results)
            for data in inputs
        ]

    def _predict_records(self, records: list[Any], callers: int) -> Any:
        if self.huggingface and "batch_predict_fn" not in self._user:
            return self.huggingface.predict_each(records)
        predictions = self._user["batch_predict_fn"](records, self._model)
        if isinstance(predictions, Iterator):
            predictions = list(map(self._copy_record, predictions))
        _check_one_each(predictions, len(records))
        # The length may match by chance, as an LSTM's pair does for two inputs. So whatever looks
        # like the model's own output is shared out only once it has matched another size too.
        self._batch_sizes_seen.add(len(records))
        is_unproven = callers > 1 and len(self._batch_sizes_seen) == 1
        if is_unproven and _may_be_whole_outputs(predictions, records):
            raise concat.Ambiguous("the output's length may match the inputs by chance")
        return predictions

    def snapshot(self, request: Request, prediction: Any) -> Snapshot:
        """Copy a request's prediction, which is encoded after other requests' calls of the model.

        Scripts hand output_fn their lasting state through the prediction, and it may write to that.
        So the model, the context, a session and what they hold are not copied, apart from arrays.
        """
        keep = [self._model, self.context]
        if (session := request.session) is not None:
            keep += [session, *(each for each in session.values() if not concat.is_dense(each))]
        return Snapshot(prediction, keep, [self._model, *_members(self._model)])

    def _copy_record(self, prediction: Any) -> Any:
        """Copy the prediction for one record, before the model is called for the next."""
        return Snapshot(prediction, [self._model, self.context]).value

    def encode(self, request: Request, prediction: Any) -> Reply:
        accept = self.accept_of(request)
        if output_fn := self._user.get("output_fn"):
            if type(prediction) is Lines:
                results = (output_fn(each, accept) for each in prediction)
                return make_reply(request, as_lines(results), accept, self._loop)
            return make_reply(request, output_fn(prediction, accept), accept, self._loop)
        if "transform_fn" in self._user:
            return make_reply(request, prediction, accept, self._loop)
        result = self._defaults.encode(prediction, accept, request.is_one_record)
        return make_reply(request, result, accept, self._loop)

    def converse(self, request: Request, messages: Iterable[str | bytes]) -> Iterator[Any]:
        """What `stream_fn` has to send. Closing this closes its generator."""
        focus(self.context, [request], WAIT)
        outgoing = self._user["stream_fn"](messages, self._model)
        if isinstance(outgoing, AsyncIterable) and not isinstance(outgoing, Iterator):
            outgoing = self._loop.iterate(outgoing)
        if not isinstance(outgoing, Iterator | list | None):
            kind = type(outgoing).__name__
            raise SageserveError(f"stream_fn returned a {kind}. Yield each message.")
        yield from outgoing or ()

    def accept_of(self, request: Request) -> str:
        accept = request.accept
        return accept if accept and accept != "*/*" else self._default_accept


def _members(model: Any) -> list[Any]:
    """The items or attributes of what model_fn has returned."""
    if isinstance(model, tuple):
        return list(model)
    members = model if isinstance(model, dict) else getattr(model, "__dict__", {})
    return list(members.values()) if len(members) <= _MAX_MEMBERS else []


def _may_be_whole_outputs(predictions: Any, inputs: list[Any]) -> bool:
    """Whether each item may hold all the batch's rows, as in a list of a model's two heads."""
    if not isinstance(predictions, list):
        return concat.holds_arrays(predictions)
    whole_batch = {len(inputs), sum(_length(each) or 1 for each in inputs)}
    return all(_length(each) in whole_batch for each in predictions)


def _length(value: Any) -> int | None:
    has_rows = isinstance(value, list) or (concat.is_dense(value) and value.ndim > 0)
    return len(value) if has_rows else None


def _check_one_each(predictions: Any, count: int) -> None:
    is_list = isinstance(predictions, list | tuple) or getattr(predictions, "ndim", 0) > 0
    if not is_list or len(predictions) != count:
        got = f"{len(predictions)} predictions" if is_list else f"a {type(predictions).__name__}"
        raise SageserveError(
            f"batch_predict_fn returned {got} for {count} inputs. Return a list with one for each."
        )


def _body(request: Request) -> str | bytearray:
    """The body as hooks expect it. It is a copy, so a retry starts from the original bytes."""
    if request.content_type not in _TEXT_TYPES:
        return bytearray(request.body)
    try:
        return request.body.decode()
    except UnicodeDecodeError as error:
        raise BadRequest(
            f"The {request.content_type} body is not UTF-8 (at byte {error.start}). "
            "Save it as UTF-8, or send it under another Content-Type."
        ) from None
