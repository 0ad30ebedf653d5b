"""The server's own pool, loop and hooks, with no process, socket or clock between them."""

import contextlib
import logging
import os
import tempfile
import traceback
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from sageserve.backends import loader
from sageserve.backends.loader import LoadedModel
from sageserve.config.misspellings import misspellings
from sageserve.config.model import MODEL_NAME, ModelConfig, resolve_for
from sageserve.config.settings import Settings
from sageserve.config.user import UserConfig
from sageserve.errors import ModelError, SageserveError, SettingError
from sageserve.logs.loggers import log
from sageserve.models.container_path import container_path_advice
from sageserve.models.layout.find import find_layout
from sageserve.protocol import messages
from sageserve.protocol.frames import Control
from sageserve.protocol.spec import WorkerSpec
from sageserve.server.endpoints.spec import worker_spec
from sageserve.server.gateway import sessions
from sageserve.server.gateway.body import too_large
from sageserve.server.pool.pool import Pool
from sageserve.server.pool.queue import Job
from sageserve.server.pool.worker import OnExit, OnMessage, Worker
from sageserve.testing.exchange import LocalExchange
from sageserve.testing.isolation import Isolation
from sageserve.worker.channel import LocalEnd
from sageserve.worker.loop import WorkerLoop
from sageserve.worker.metrics import Metrics
from sageserve.worker.warmup import Warmup

# One worker of the direct engine can serve every script.
_FORCED = {
    "SAGESERVE_ENGINE": "direct",
    "SAGEMAKER_MULTI_MODEL": "false",
    "SAGESERVE_STOCK_WORKER": "false",
}


class LocalServer:
    """Serves one model through a real pool and worker loop, all on the caller's thread."""

    def __init__(
        self,
        folder: Path,
        env: Mapping[str, str],
        cleanup: contextlib.ExitStack,
        replace_forward: Callable[[Any], None] | None = None,
    ) -> None:
        """Load and warm up the model, and leave on `cleanup` all that must be undone.

        `replace_forward` is as for `load_backend`.
        """
        scratch = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="sageserve-"))
        self.settings, self.config, spec = _configure(folder, env, Path(scratch))
        self._folder = folder
        self._isolation = Isolation(spec.root, spec.import_paths, env)
        cleanup.callback(self._isolation.close)
        gpu = next(iter(self.config.gpu_ids), None)
        with self.isolated():
            try:
                warmup, metrics = Warmup(spec), Metrics(spec.name, spec.settings.metrics_config)
                code = loader.import_code(spec)
                context = loader.make_context(spec, code, gpu, metrics)
                model = loader.load_backend(spec, code, context, _warn, replace_forward)
                cleanup.callback(self._close_backend, model)
                warmup.run(model, lambda _: None)
            except Exception as error:
                self._add_path_advice(error)
                raise
            self._start_pool(spec.name, model, gpu)

    @property
    def batches_by_default(self) -> bool:
        return self._pool.batches_by_default

    def isolated(self) -> contextlib.AbstractContextManager[None]:
        """Give a block the variables, import path and working folder that the script has."""
        return self._isolation.running()

    def run(self, exchanges: list[LocalExchange]) -> None:
        """Answer requests that arrive together."""
        with self.isolated(), _ExceptionCollector(exchanges):
            for exchange in exchanges:
                self._submit(exchange)
            (worker,) = self._pool.workers
            try:
                while self._hand_over(worker, len(exchanges)):
                    self._worker.run()
            finally:  # A hook may have raised what no server catches, such as `pytest.fail`.
                for exchange in exchanges:
                    exchange.hang_up()
                worker.release(worker.held)
                self._worker.forget()
            self._pool.run_turn()
            self._worker.run()  # This drops the state of the sessions that the turn has ended.
        for exchange in exchanges:
            if exchange.exception:
                self._add_path_advice(exchange.exception)

    def _start_pool(self, name: str, model: LoadedModel, gpu: int | None) -> None:
        """Start a pool whose one worker runs the loaded model."""

        def fork(gpu: int | None, on_message: OnMessage, on_exit: OnExit) -> LocalWorker:
            self._worker = LocalWorker(model, on_message)
            return self._worker

        self._pool = Pool(name, self.config, fork, lambda _: _StoppedTimer())
        self._pool.start_worker(0, gpu)
        self._pool.run_turn()
        self._worker.report_load()

    def _close_backend(self, model: LoadedModel) -> None:
        with self.isolated():
            model.backend.close()

    def _hand_over(self, worker: Worker, count: int) -> int:
        if self.batches_by_default:
            return self._pool.hand_over_share(worker)
        return self._pool.hand_over(worker, count, as_batch=True)

    def _add_path_advice(self, error: BaseException) -> None:
        """Add a note to the script's own exception, if a path of the container caused it."""
        failure = "".join(traceback.format_exception(error))
        notes = vars(error).get("__notes__", [])  # Python 3.10 has no `add_note`.
        if (advice := container_path_advice(failure, self._folder)) and advice not in notes:
            vars(error)["__notes__"] = [*notes, advice]
            log.warning("%s", advice)

    def _submit(self, exchange: LocalExchange) -> None:
        try:
            if len(exchange.body.data) > (limit := self.settings.max_request_size):
                raise too_large(limit)
            if self.settings.sessions:
                sessions.submit(self._pool, exchange)
            else:
                self._pool.submit(exchange)
        except SageserveError as error:
            exchange.fail(error)


def _configure(
    folder: Path, env: Mapping[str, str], scratch: Path
) -> tuple[Settings, ModelConfig, WorkerSpec]:
    """Read the settings and the model's layout as a server would, but for one worker."""
    if not folder.is_dir():
        raise ModelError(f"{folder} is not a folder. Give the model's folder, unpacked.")
    environ = {"SAGESERVE_ERROR_DETAILS": "true", **os.environ, **env, **_FORCED}
    user = UserConfig.read(environ)
    settings = Settings.read(environ, user.properties)
    if settings.hf_model_id:
        raise SettingError("Endpoint does not download HF_MODEL_ID. Unset it, and give a folder.")
    layout = find_layout(
        folder,
        program=settings.program,
        submit_directory=settings.submit_directory,
        scratch=scratch,
    )
    gpus = torch.cuda.device_count() if settings.number_of_gpu != 0 else 0
    config = resolve_for(settings, user, 1, gpus, MODEL_NAME, layout.config_file)
    config.check_engine(settings)
    _warn([*misspellings(env), *layout.warnings, *config.warnings])
    config = replace(config, min_workers=1, max_workers=1, worker_concurrency=1)
    return settings, config, worker_spec(settings, MODEL_NAME, layout, config)


class _StoppedTimer:
    """A pool's `Timer` whose time stands still, so that nothing times out in a debugger."""

    def now(self) -> float:
        return 0

    def call_soon(self) -> None:
        pass

    def call_by(self, when: float) -> None:
        pass


class _ExceptionCollector(logging.Handler):
    """Gives each exchange its exception from the log, since a worker keeps none alive."""

    def __init__(self, exchanges: list[LocalExchange]) -> None:
        super().__init__()
        self._exchanges = {exchange.id: exchange for exchange in exchanges}

    def __enter__(self) -> None:
        log.setLevel(logging.INFO)
        log.addHandler(self)

    def __exit__(self, *_: object) -> None:
        log.removeHandler(self)

    def emit(self, record: logging.LogRecord) -> None:
        exchange = self._exchanges.get(getattr(record, "request_id", ""))
        if exchange and (error := getattr(record, "error", None)) is not None:
            exchange.record_exception(error)


def _warn(warnings: list[str]) -> None:
    for warning in warnings:
        log.warning("%s", warning)


class LocalWorker:
    """A pool's `Process` that runs on the caller's thread, with no process and no channel."""

    pid: int | None = None

    def __init__(self, model: LoadedModel, on_message: OnMessage) -> None:
        self._model = model
        self._inbox: deque[list[Job]] = deque()
        self._end = LocalEnd(on_message)
        self._loop = WorkerLoop(self._end, model, model.error_policy)

    def report_load(self) -> None:
        """Tell the pool that the model has loaded. No thread here could cancel a request."""
        capabilities = replace(self._model.backend.capabilities, supports_cancel=False)
        self._end.report(messages.Warnings(self._model.warnings))
        self._end.report(messages.Loaded(capabilities))

    def run(self) -> None:
        """Act on the control messages, and then run every request in the inbox."""
        self._loop.poll_controls()
        while self._inbox:
            jobs = self._inbox.popleft()
            requests = [job.caller.for_worker(job.number, job.session_id) for job in jobs]
            self._loop.run(requests, [])

    def forget(self) -> None:
        """Drop the requests that have not been answered."""
        self._inbox.clear()
        self._loop.forget_running()

    def send(self, jobs: list[Job]) -> None:
        self._inbox.append(jobs)

    def take_back(self) -> tuple[()]:
        return ()

    def send_control(self, control: Control, number: int, data: bytes = b"") -> None:
        self._end.add_control((control, number, data))

    def poll(self) -> None:
        pass

    def stop(self) -> None:
        pass

    def kill(self, show_stack: bool) -> None:
        pass
