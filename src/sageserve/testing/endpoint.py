"""The server's own pool, loop and hooks, with no process, socket or clock between them."""

import contextlib
import dataclasses
import logging
import math
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, cast

import torch

from sageserve.endpoints.spec import worker_spec
from sageserve.errors import SageserveError, SettingError
from sageserve.gateway import sessions
from sageserve.gateway.body import too_large
from sageserve.handler.log import log
from sageserve.models.config import MODEL_NAME, ModelConfig, resolve_for
from sageserve.models.config.user import UserConfig
from sageserve.models.layout.find import find_layout
from sageserve.pool.alarm import Alarm
from sageserve.pool.pool import Pool
from sageserve.settings import Settings
from sageserve.testing.calls import Call, Response
from sageserve.testing.isolation import as_in_a_worker
from sageserve.testing.local_worker import LocalWorker
from sageserve.wire import WorkerSpec
from sageserve.worker import loading
from sageserve.worker.metrics import Metrics
from sageserve.worker.warmup import Warmup

_JSON = "application/json"
_SESSION = "X-Amzn-SageMaker-Session-Id"

Headers = Mapping[str, str] | None


class Endpoint:
    """Loads a model for the length of a `with` block. A failed load raises its own exception.

    `env` holds the endpoint's variables, beside those of this process.
    """

    def __init__(self, model_dir: str | os.PathLike[str], env: Mapping[str, object] | None = None):
        self._folder = Path(model_dir).absolute()
        self._env = {name: str(value) for name, value in (env or {}).items()}
        self._undo: contextlib.ExitStack | None = None

    def __enter__(self) -> "Endpoint":
        if self._undo:
            raise RuntimeError("This Endpoint is open already.")
        with contextlib.ExitStack() as undo:
            scratch = undo.enter_context(tempfile.TemporaryDirectory(prefix="sageserve-"))
            config, spec = self._configure(Path(scratch))
            decoding = {"TS_DECODE_INPUT_REQUEST": str(spec.decode_input).lower()}
            undo.enter_context(as_in_a_worker(spec.import_paths, decoding | self._env))
            self._root = spec.root
            with _in_folder(self._root):
                self._start(config, spec, undo)
            self._undo = undo.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        if undo := self._undo:
            self._undo = None
            undo.close()

    def invoke(
        self,
        body: Any,
        content_type: str | None = _JSON,
        accept: str | None = None,
        headers: Headers = None,
    ) -> Response:
        """Text and bytes are sent as they are, and anything else as JSON."""
        return self.invoke_batch([body], content_type, accept, headers)[0]

    def invoke_batch(
        self,
        bodies: Sequence[Any],
        content_type: str | None = _JSON,
        accept: str | None = None,
        headers: Headers = None,
    ) -> list[Response]:
        """Requests that reach the worker together. The model's batch size must allow so many."""
        if not self._undo:
            raise RuntimeError("Use this Endpoint inside `with Endpoint(...) as endpoint:`.")
        if isinstance(bodies, str | bytes | Mapping):
            raise TypeError("invoke_batch takes a list with a body for each request.")
        if len(bodies) > (size := self._pool.config.batch_size):
            raise ValueError(
                f"{len(bodies)} requests are no batch, since the batch size is {size}. "
                f'Pass env={{"SAGEMAKER_TS_BATCH_SIZE": "{len(bodies)}"}}.'
            )
        named: dict[str, str | None] = {"Content-Type": content_type, "Accept": accept}
        given = {name.lower() for name in headers or ()}
        named = {name: named[name] for name in named if name.lower() not in given}
        calls = [Call(body, {**named, **(headers or {})}) for body in bodies]
        with _in_folder(self._root), _Failures(calls):
            self._run(calls)
        return [call.response() for call in calls]

    @contextlib.contextmanager
    def session(self) -> Iterator["Session"]:
        """Open a stateful session, and close it afterwards."""
        if self._undo and not self._settings.sessions:
            raise ValueError(
                'For sessions, pass env={"SAGEMAKER_ENABLE_STATEFUL_SESSIONS": "true"}.'
            )
        opening = self.invoke({"requestType": "NEW_SESSION"})
        if opening.exception:
            raise opening.exception
        session = Session(self, opening.json()["sessionId"])
        try:
            yield session
        finally:
            session.invoke({"requestType": "CLOSE"})

    def _configure(self, scratch: Path) -> tuple[ModelConfig, WorkerSpec]:
        """As for one worker of the direct engine, which can serve every script."""
        ours = {"SAGESERVE_ENGINE": "direct", "SAGEMAKER_MULTI_MODEL": "false"}
        environ = {**os.environ, **self._env, **ours, "SAGESERVE_STOCK_WORKER": "false"}
        user = UserConfig.read(environ)
        settings = self._settings = Settings.read(environ, user.properties)
        if settings.hf_model_id:
            raise SettingError("Endpoint downloads nothing. Unset HF_MODEL_ID, and give a folder.")
        layout = find_layout(
            self._folder,
            program=settings.program,
            submit_directory=settings.submit_directory,
            scratch=scratch,
        )
        gpus = torch.cuda.device_count() if settings.number_of_gpu != 0 else 0
        config = resolve_for(settings, user, 1, gpus, MODEL_NAME, layout.config_file)
        _warn([*layout.warnings, *config.warnings])
        config = dataclasses.replace(config, min_workers=1, max_workers=1, worker_concurrency=1)
        return config, worker_spec(settings, MODEL_NAME, layout, config)

    def _start(self, config: ModelConfig, spec: WorkerSpec, undo: contextlib.ExitStack) -> None:
        gpu, warmup = next(iter(config.cards), None), Warmup(spec)
        metrics = Metrics(spec.name, spec.metrics_config)
        loaded = loading.load(spec, loading.import_code(spec), gpu, metrics, _warn)
        if loaded.pipeline:
            undo.callback(loaded.pipeline.close)
        loading.extend_context(spec, loaded)
        warmup.run(loaded.runner, loaded.summary["joins"], loaded.context, lambda _: None)

        def fork(_: int | None, on_frame: Any, __: Any) -> LocalWorker:
            self._process = LocalWorker(loaded, spec.max_response_size, on_frame)
            return self._process

        self._alarm = _StoppedAlarm()
        self._pool = Pool(spec.name, config, fork, cast(Alarm, self._alarm))
        self._pool.start_worker(0, gpu)
        self._alarm.callback()
        self._process.report("loaded", size=0, listens=False, **loaded.summary)

    def _run(self, calls: list[Call]) -> None:
        pool, limit = self._pool, self._settings.max_request_size
        for call in calls:
            try:
                if len(call.body.data) > limit:
                    raise too_large(limit)
                if self._settings.sessions:
                    sessions.submit(pool, call)
                else:
                    pool.submit(call)
            except SageserveError as error:
                call.fail(error)
        (worker,) = pool.workers
        try:
            while pool.hand_over(worker, len(calls), as_batch=True):
                self._process.run()
        finally:  # A hook may have raised what no server catches, such as `pytest.fail`.
            for call in calls:
                call.hang_up()
            worker.held.clear()
        self._alarm.callback()
        self._process.run()  # So that a closed session's state goes now.


@dataclasses.dataclass(frozen=True)
class Session:
    _endpoint: Endpoint
    id: str

    def invoke(
        self,
        body: Any,
        content_type: str | None = _JSON,
        accept: str | None = None,
        headers: Headers = None,
    ) -> Response:
        """As `Endpoint.invoke`, in this session."""
        named = {**(headers or {}), _SESSION: self.id}
        return self._endpoint.invoke(body, content_type, accept, named)


class _StoppedAlarm:
    """Its time stands still, so that nothing times out in a debugger."""

    callback: Callable[[], None]

    def now(self) -> float:
        return 0

    def soon(self) -> None:
        pass

    def by(self, when: float = math.inf) -> None:
        pass


class _Failures(logging.Handler):
    """Takes each exception from its log record. A server keeps none, as it holds on to memory."""

    def __init__(self, calls: list[Call]) -> None:
        super().__init__()
        self._calls = {call.id: call for call in calls}

    def __enter__(self) -> None:
        log.setLevel(logging.INFO)
        log.addHandler(self)

    def __exit__(self, *_: object) -> None:
        log.removeHandler(self)

    def emit(self, record: logging.LogRecord) -> None:
        if error := getattr(record, "error", None):
            self._calls[getattr(record, "request_id", "")].exception = error


@contextlib.contextmanager
def _in_folder(folder: str) -> Iterator[None]:
    """Only while the script runs, so that a test's own relative paths keep their meaning."""
    before = os.getcwd()
    os.chdir(folder)
    try:
        yield
    finally:
        os.chdir(before)


def _warn(warnings: list[str]) -> None:
    for warning in warnings:
        log.warning("%s", warning)
