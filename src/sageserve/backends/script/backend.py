"""The backend of a model with a script, whose hooks override steps of another backend."""

from collections.abc import AsyncIterable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from sageserve.backends.concat import Ambiguous
from sageserve.backends.context import bind_requests
from sageserve.backends.interface import Backend, Failure, Lines, ModelBackend, Tables, by_record
from sageserve.backends.replies import make_reply, to_bytes
from sageserve.backends.request import Reply, Request, current_requests
from sageserve.backends.script.hooks import UserScript
from sageserve.backends.snapshot import Snapshot, holds_arrays, is_dense
from sageserve.errors import BadRequest, SageserveError
from sageserve.protocol.frames import WEBSOCKET
from sageserve.protocol.messages import Capabilities

# Scripts for sagemaker-pytorch-inference expect text for just these types, with no charset after.
_TEXT_TYPES = ("application/json", "text/csv")
_MAX_MEMBERS = 200  # A larger dict is a lookup table, which is too slow to list for each request.
_NEVER_JOINED = (
    "A batch's requests run one by one and are never joined, because {}. "
    "For one model call a batch, use batch_predict_fn in its place."
)


class ScriptBackend(Backend):
    """Runs each step through the script's hook for it, or else through the model's own backend."""

    def __init__(self, script: UserScript, inner: ModelBackend) -> None:
        self._inner = inner
        self._model = inner.model
        self._context = script.context
        self._event_loop = script.event_loop
        self._default_accept = inner.setup.settings.default_accept
        self._hooks = {name: hook.call for name, hook in script.hooks.items()}
        self._batch_sizes_seen: set[int] = set()  # Sizes that batch_predict_fn's result has had.

        self.capabilities = _capabilities(script, inner.capabilities)
        self.reuses_inputs = "input_fn" in self._hooks or inner.reuses_inputs
        # An output_fn may call the model while the other predictions wait. It may also `torch.save`
        # its own, which for a view would send the other callers' rows too.
        self.needs_own_predictions = "output_fn" in self._hooks or inner.needs_own_predictions
        if "transform_fn" in self._hooks:
            self.unfused_warning = _NEVER_JOINED.format("the script defines transform_fn")
        elif "predict_fn" in self._hooks and script.hooks["predict_fn"].takes_context:
            self.unfused_warning = _NEVER_JOINED.format("predict_fn takes the context")
        else:
            self.unfused_warning = inner.unfused_warning

    def check_accept(self, request: Request) -> None:
        if "output_fn" not in self._hooks and "transform_fn" not in self._hooks:
            self._inner.check_accept(request)

    def decode(self, request: Request) -> Any:
        bind_requests(self._context)
        if input_fn := self._hooks.get("input_fn"):
            return input_fn(_body(request), request.content_type)
        if "transform_fn" in self._hooks:
            return _body(request), request.content_type, request.accept_or(self._default_accept)
        return self._inner.decode(request)

    def predict(self, inputs: list[Any]) -> Sequence[Any]:
        bind_requests(self._context)
        if "batch_predict_fn" in self._hooks:
            results = by_record(inputs, lambda records: self._predict_batch(records, len(inputs)))
            return [Failure(each) if isinstance(each, Exception) else each for each in results]
        if predict_fn := self._hooks.get("predict_fn"):
            (data,) = inputs  # Gradients stay on, since a script may need them for its answer.
            if type(data) is Lines:
                return [data.map(lambda record: self._copy_record(predict_fn(record, self._model)))]
            return [predict_fn(data, self._model)]
        if transform_fn := self._hooks.get("transform_fn"):
            return [transform_fn(self._model, *inputs[0])]
        return self._inner.predict(inputs)

    def encode(self, request: Request, prediction: Any) -> Reply:
        bind_requests(self._context)
        accept = request.accept_or(self._default_accept)
        if output_fn := self._hooks.get("output_fn"):
            if type(prediction) is Lines:
                result = _join_lines(output_fn(each, accept) for each in prediction)
            else:
                result = output_fn(prediction, accept)
            return self._reply(request, result, accept)
        if "transform_fn" in self._hooks:
            return self._reply(request, prediction, accept)
        return self._inner.encode(request, prediction)

    def group(self, inputs: dict[Request, Any]) -> Iterator[dict[Request, Any]]:
        if self._inner.setup.script_predicts:
            return super().group(inputs)
        return self._inner.group(inputs)

    def decode_tables(self, requests: list[Request]) -> Tables | None:
        if self._inner.setup.has_hook("input_fn", "output_fn", "transform_fn"):
            return None
        return self._inner.decode_tables(requests)

    def snapshot(self, request: Request, value: Any) -> Snapshot:
        """Copy a value, apart from the model, the context, the session and what those hold.

        Scripts hand their lasting state to output_fn through the prediction, and it may write to
        that. Only the arrays in a session are copied.
        """
        keep = [self._model, self._context]
        if (session := request.session) is not None:
            keep += [session, *(each for each in session.values() if not is_dense(each))]
        return Snapshot(value, keep, [self._model, *_members(self._model)])

    def run_websocket(self, request: Request, messages: Iterator[str | bytes]) -> Iterator[Any]:
        """Yield what `stream_fn` has to send. Closing this generator closes the hook's."""
        bind_requests(self._context)
        outgoing = self._as_iterator(self._hooks["stream_fn"](messages, self._model))
        if not isinstance(outgoing, Iterator | list | None):
            kind = type(outgoing).__name__
            raise SageserveError(f"stream_fn returned a {kind}. Yield each message.")
        yield from outgoing or ()

    def close(self) -> None:
        self._event_loop.close()
        self._inner.close()

    def _predict_batch(self, records: list[Any], callers: int) -> list[Any]:
        """Call batch_predict_fn, and raise unless its result has one prediction for each record."""
        predictions = self._hooks["batch_predict_fn"](records, self._model)
        if isinstance(predictions, Iterator):
            predictions = list(map(self._copy_record, predictions))
        one_each = _one_each(predictions, len(records))
        # The length may match by chance, as an LSTM's pair does for two inputs. A result that looks
        # like the model's own output is therefore shared out only once it has matched two sizes.
        self._batch_sizes_seen.add(len(records))
        is_unproven = callers > 1 and len(self._batch_sizes_seen) == 1
        if is_unproven and _may_be_whole_outputs(predictions, records):
            raise Ambiguous("the output's length may match the inputs by chance")
        return one_each

    def _copy_record(self, prediction: Any) -> Any:
        """Copy the prediction for one record, before the model is called for the next."""
        sessions = [request.session for request in current_requests.get()]
        return Snapshot(prediction, [self._model, self._context, *sessions]).value

    def _reply(self, request: Request, result: Any, accept: str) -> Reply:
        """Make a reply of what a hook returns: a body or a stream, perhaps with a content type."""
        content_type: str | None = accept
        if isinstance(result, tuple):
            if len(result) < 2 or not (result[1] is None or isinstance(result[1], str)):
                raise SageserveError(
                    "A hook that returns a tuple must return (body, content_type)."
                )
            result, content_type = result[0], result[1] or accept
        elif "content-type" in request.get_response_headers():
            content_type = None  # The hook has set it through the context.
        if isinstance(result, bytes):
            return request.reply(result, content_type)
        return make_reply(request, self._as_iterator(result), content_type)

    def _as_iterator(self, result: Any) -> Any:
        """Let plain code read an async iterable. Any other value is returned as it is."""
        if isinstance(result, AsyncIterable) and not isinstance(result, Iterator):
            return self._event_loop.iterate(result)
        return result


def _capabilities(script: UserScript, inner: Capabilities) -> Capabilities:
    """Work out what a backend can do once the script's hooks override its steps."""
    hooks = script.hooks
    result = replace(inner, hooks=tuple(hooks))
    if "batch_predict_fn" in hooks:
        steps = ("input_fn", "batch_predict_fn", "output_fn")
        result = replace(result, batch_mode="list", fuses_batches=True, steps=steps)
    elif "predict_fn" in hooks or "transform_fn" in hooks:
        result = replace(result, batch_mode="loop", fuses_batches=False)
    if "transform_fn" in hooks:
        result = replace(result, steps=(None, "transform_fn", None))
    if "stream_fn" in hooks:
        result = replace(result, routes=(*inner.routes, WEBSOCKET), supports_cancel=True)
    if any(hook.is_async for hook in hooks.values()):
        result = replace(result, supports_cancel=True)
    return result


def _body(request: Request) -> str | bytearray:
    """Return the body as hooks expect it. It is a copy, so a retry starts from the same bytes."""
    if request.content_type not in _TEXT_TYPES:
        return bytearray(request.body)
    try:
        return request.body.decode()
    except UnicodeDecodeError as error:
        raise BadRequest(
            f"The {request.content_type} body is not UTF-8 (at byte {error.start}). "
            "Save it as UTF-8, or send it under another Content-Type."
        ) from None


def _join_lines(results: Iterable[Any]) -> tuple[bytes, str | None]:
    """Join what output_fn returns for each record. Each is encoded before the next is made."""
    lines, content_types = [], []
    for result in results:
        body, content_type = result[:2] if isinstance(result, tuple) else (result, None)
        lines.append(to_bytes(body).rstrip(b"\r\n") + b"\n")
        content_types.append(content_type)
    return b"".join(lines), content_types[0]


def _members(model: Any) -> list[Any]:
    """List the items or attributes of what model_fn has returned."""
    if isinstance(model, tuple):
        return list(model)
    members = model if isinstance(model, dict) else getattr(model, "__dict__", {})
    return list(members.values()) if len(members) <= _MAX_MEMBERS else []


def _one_each(predictions: Any, count: int) -> list[Any]:
    """List the items of batch_predict_fn's result, or raise unless there are so many."""
    # A DataFrame has the length of its rows, but yields the names of its columns.
    is_array = getattr(predictions, "ndim", 0) > 0 and not hasattr(predictions, "columns")
    got = f"a {type(predictions).__name__}"
    if is_array or isinstance(predictions, list | tuple):
        if len(items := list(predictions)) == count:
            return items
        got = f"{len(items)} predictions"
    raise SageserveError(
        f"batch_predict_fn returned {got} for {count} inputs. Return a list with one for each."
    )


def _may_be_whole_outputs(predictions: Any, inputs: list[Any]) -> bool:
    """Whether each item may hold all the batch's rows, as in a list of a model's two heads."""
    if not isinstance(predictions, list):
        return holds_arrays(predictions)
    whole_batch = {len(inputs), sum(_row_count(each) or 1 for each in inputs)}
    return all(_row_count(each) in whole_batch for each in predictions)


def _row_count(value: Any) -> int | None:
    has_rows = isinstance(value, list) or (is_dense(value) and value.ndim > 0)
    return len(value) if has_rows else None
