"""The batch executor, which runs requests through a backend.

Every request gets exactly one reply, and each caller gets what it would have got alone.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from typing import Any

from sageserve.backends import cuda
from sageserve.backends.failures import error_reply, is_out_of_memory
from sageserve.backends.interface import Backend, Failure
from sageserve.backends.request import DECODE, ENCODE, PREDICT, WAIT, Reply, Request
from sageserve.backends.snapshot import Snapshot, holds_arrays
from sageserve.errors import SageserveError
from sageserve.logs.loggers import log

Answers = Iterator[tuple[Any, Reply]]  # Each request, of the class that was given, and its reply.
# An outcome is a prediction, the `Snapshot` of one if it had to be copied, or already the `Reply`.
Outcomes = Iterable[tuple[Request, Any]]


class Executor:
    """Runs batches, times each step, and keeps one request's failure from harming the others.

    `run` takes requests through all steps. A worker that overlaps the steps of different requests
    calls `decode`, `predict` and `encode` itself.
    """

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self._fuses_batches = backend.capabilities.fuses_batches
        # The time of a step that has no name of its own counts towards predict.
        steps = backend.capabilities.steps
        self._decoding = DECODE if steps[DECODE] else PREDICT
        self._encoding = ENCODE if steps[ENCODE] else PREDICT

    def run(self, requests: Iterable[Request]) -> Answers:
        """Yield each reply as soon as it is made, and go on only when the next one is asked for.

        A streamed reply is thus read to its end while its request is still the current one.
        """
        if self._fuses_batches:
            for request, outcome in self._decode_and_predict(list(requests)):
                yield request, self.encode(request, outcome)
        else:
            for request in requests:
                yield request, self._run_alone(request)

    def decode(self, request: Request) -> Any:
        """Decode a request that will then wait for its batch."""
        backend = self.backend
        Request.begin_all([request], self._decoding)
        backend.check_accept(request)
        data = backend.decode(request)
        with contextlib.suppress(RecursionError):  # Only parsed text is nested so deeply.
            if backend.reuses_inputs and holds_arrays(data):
                data = backend.snapshot(request, data).value
        request.begin(WAIT)
        return data

    def predict(self, inputs: dict[Request, Any]) -> Outcomes:
        """Yield each request's outcome. The dict is emptied, to free the inputs' memory."""
        for group in self.backend.group(inputs):
            outcomes = self._call_model(
                list(group), functools.partial(self.backend.predict, list(group.values()))
            )
            group.clear()
            yield from outcomes
            del outcomes  # The next call must not run while this one's outputs are held.

    def encode(self, request: Request, outcome: Any) -> Reply:
        """Turn an outcome of `predict` into the reply."""
        if type(outcome) is Reply:
            return outcome
        prediction = outcome.value if type(outcome) is Snapshot else outcome
        Request.begin_all([request], self._encoding)
        try:
            reply = self.backend.encode(request, prediction)
        except Exception as error:
            return error_reply(request, error)
        return reply if type(reply) is Reply else _not_a_reply(request, reply)

    def _run_alone(self, request: Request) -> Reply:
        """Run a request that shares no call, and so needs no copies and no second attempt."""
        backend = self.backend
        Request.begin_all([request], self._decoding)
        try:
            backend.check_accept(request)
            value = backend.decode(request)
            request.drop_body()
            request.begin(PREDICT)
            value = backend.predict([value])  # Reusing the name frees the input.
            if len(value) != 1:
                raise _wrong_count(len(value), 1)
            (value,) = value
            if type(value) is Failure:
                raise value.error
            request.begin(self._encoding)
            reply = backend.encode(request, value)
        except Exception as error:
            return error_reply(request, error)
        return reply if type(reply) is Reply else _not_a_reply(request, reply)

    def _decode_and_predict(self, requests: list[Request]) -> Outcomes:
        if len(requests) > 1 and (call := self.backend.fast_path(requests)):
            outcomes = self._call_model(requests, call)
            del call  # The call holds the joined input.
            yield from outcomes
            return
        inputs: dict[Request, Any] = {}
        for request in requests:
            try:
                inputs[request] = self.decode(request)
            except Exception as error:
                yield request, error_reply(request, error)
        if inputs:
            yield from self.predict(inputs)

    def _call_model(self, requests: list[Request], call: Callable[[], Sequence[Any]]) -> Outcomes:
        """Make one call of the model for these requests, and share out what it gives."""
        Request.begin_all(requests, PREDICT)
        try:
            predictions = call()
            if len(predictions) != len(requests):
                raise _wrong_count(len(predictions), len(requests))
            # A GPU reports a fault late, where it would be blamed on the first reply to be encoded.
            if len(requests) > 1 and (sticky_error := cuda.find_sticky_error(None)):
                raise RuntimeError(sticky_error)
        except Exception as error:
            return self._recover(requests, error)
        finally:
            Request.begin_all(requests, WAIT)
        should_copy = len(requests) > 1 and self.backend.needs_own_predictions
        shares = zip(requests, predictions, strict=True)
        return [(request, self._outcome(request, each, should_copy)) for request, each in shares]

    def _outcome(self, request: Request, prediction: Any, should_copy: bool) -> Any:
        """Make one request's outcome. All of a call's are made before any is encoded."""
        if type(prediction) is Failure:
            return error_reply(request, prediction.error)
        try:
            return self.backend.snapshot(request, prediction) if should_copy else prediction
        except Exception as error:
            return error_reply(request, error)

    def _recover(self, requests: list[Request], error: Exception) -> Outcomes:
        """Fail a lone request. Run others again: in halves if they were too big, and else singly.

        The parts run only when the result is read, outside the `except`, whose traceback keeps the
        failed call's memory alive. Each is decoded again, as hooks may edit their input in place.
        """
        if len(requests) == 1:
            return [(requests[0], error_reply(requests[0], error))]
        if sticky_error := cuda.find_sticky_error(error):
            raise cuda.CudaUnusable(sticky_error) from error
        given_up = {each: error_reply(each, error) for each in requests if each.cancellation}
        requests = [request for request in requests if request not in given_up]
        if not requests:
            return given_up.items()
        for request in requests:
            request.reset_reply()
        if is_out_of_memory(error):
            log.warning("A batch of %d ran out of memory, and is run in halves.", len(requests))
            parts = [requests[: len(requests) // 2], requests[len(requests) // 2 :]]
        else:
            log.debug("A batch of %d failed, and is run singly: %r", len(requests), error)
            parts = [[request] for request in requests]
        return chain(given_up.items(), chain.from_iterable(map(self._decode_and_predict, parts)))


def _wrong_count(predictions: int, inputs: int) -> SageserveError:
    return SageserveError(f"The backend gave {predictions} predictions for {inputs} inputs.")


def _not_a_reply(request: Request, value: object) -> Reply:
    text = f"The backend's encode returned a {type(value).__name__}. Return request.reply(body)."
    return error_reply(request, SageserveError(text))
