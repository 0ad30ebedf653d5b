"""A worker from its birth to its first batch: set up the process, load the model, report."""

import contextlib
import faulthandler
import json
import logging
import os
import pickle
import re
import sys
from pathlib import Path
from typing import NoReturn

import torch

from sageserve.backends import cuda
from sageserve.backends.failures import describe, users_traceback
from sageserve.backends.script import importer
from sageserve.errors import OutOfResources, shortage
from sageserve.logs import events
from sageserve.logs.loggers import log
from sageserve.protocol import frames, messages
from sageserve.protocol.spec import WorkerSpec
from sageserve.system.memory import Footprint
from sageserve.system.processes import activated, python_command
from sageserve.system.tasks import check_room_for_threads
from sageserve.worker import allocator, loading, setup
from sageserve.worker.channel import LogReports, WorkerEnd
from sageserve.worker.diagnostics.profiler import Profiler
from sageserve.worker.loop import report_metrics
from sageserve.worker.metrics import Metrics
from sageserve.worker.serving import Serving
from sageserve.worker.spawn import forking, shutdown
from sageserve.worker.spawn.template import TemplateProcess
from sageserve.worker.warmup import Warmup

# torch and its maths libraries read these once, and the fork server has made them do so.
# Not every KMP_ and MKL_ name: importing scikit-learn, for one, sets some that do not matter.
_READ_AT_IMPORT = re.compile(
    r"G?OMP_\w+|(MKL|OPENBLAS)_NUM_THREADS|MKL_(DYNAMIC|CBWR)|KMP_(AFFINITY|BLOCKTIME)"
    r"|(PY)?TORCH_(JIT|TENSOREXPR)\w*|TORCH_LOGS"
)


class Startup:
    """A *warm* worker runs in the fork. A *cold* one goes on to exec Python anew."""

    def __init__(self, spec_path: str, gpu: int | None, is_isolated: bool, *fds: int) -> None:
        """`fds` are the channel's two. With a third, for births, this process is a template."""
        self._spec_path = spec_path
        self._spec: WorkerSpec = pickle.loads(Path(spec_path).read_bytes())
        self._gpu = gpu
        self._is_isolated = is_isolated  # The other GPUs are hidden from this process.
        self._fds = fds
        self._channel = WorkerEnd(*fds[:2])
        self._births = fds[2] if fds[2:] else None
        self._first_folder = os.getcwd()
        self._warnings: list[str] = []  # About the script.

    def run_warm(self) -> None:
        spec = self._spec
        if spec.gpu_per_worker:
            self._isolate_gpu()
        if spec.hides_gpus:
            os.environ["CUDA_VISIBLE_DEVICES"] = ""
        if spec.threads:  # On a multi-model endpoint, it may differ from the fork server's.
            os.environ["OMP_NUM_THREADS"] = str(spec.threads)
            if spec.threads != torch.get_num_threads():
                torch.set_num_threads(spec.threads)
        if importer.own_modules(importer.leading(spec.import_paths)) & {"numpy", "torch"}:
            setup.export_import_paths(spec)
            self._go_cold()
        if spec.python:
            self._go_cold()
        self.run(is_cold=False)

    def _isolate_gpu(self) -> bool:
        """Hide every GPU but this worker's, which becomes id 0. Returns whether that was needed."""
        if self._gpu is None or self._is_isolated:
            return False
        os.environ["CUDA_VISIBLE_DEVICES"] = self._spec.gpus[self._gpu]
        self._gpu, self._is_isolated = 0, True
        return True

    def _go_cold(self) -> NoReturn:
        for fd in self._fds:
            os.set_inheritable(fd, True)
        os.chdir(self._first_folder)
        sys.stdout.flush()
        state = json.dumps([self._spec_path, self._gpu, self._is_isolated, *self._fds])
        command = python_command(self._spec.python or sys.executable, __name__, state)
        os.execve(command[0], command, activated(os.environ, self._spec.python))

    def run(self, is_cold: bool) -> None:
        with shutdown.on_request():
            self._load_and_serve(is_cold)

    def _load_and_serve(self, is_cold: bool) -> None:
        try:
            self._set_up_process()
            metrics = Metrics(self._spec.name, self._spec.settings.metrics_config)
            warmup = Warmup(self._spec)
            profiler = Profiler(file) if (file := os.getenv(events.PROFILE_VARIABLE)) else None
            if self._births is None:
                loaded = self._load(metrics, is_cold)
                report_metrics(self._channel, metrics.pending)
            else:
                template = TemplateProcess(self._channel, self._births)
                with template.on_one_thread():
                    loaded = self._load(metrics, is_cold)
                if unsafe_reason := template.unsafe_reason():
                    self._channel.report(messages.Unshared(unsafe_reason))
                    shutdown.wait_for_request()
                report_metrics(self._channel, metrics.pending)
                _set_oom_score(0)  # Its end would free nothing.
                self._channel = template.fork_workers()
                self._begin_loading()
            context, runner, summary = loaded.context, loaded.runner, loaded.summary
            loading.extend_context(self._spec, loaded)
            if self._spec.keeps_freed_memory:
                allocator.keep_freed_memory()
            warmup.run(runner, summary["fuses_batches"], context, self._on_warmup_file)
            metrics.pending.clear()
            serving = Serving(self._channel, self._spec, loaded, metrics.pending)
            if profiler:
                serving.profile(profiler)
            if limit := self._spec.settings.slow_request_ms:
                serving.watch_for_slow_requests(limit, summary["steps"])
            serving.start_threads(runner, summary["fuses_batches"])
        except shutdown.StopRequested:
            raise
        except BaseException as error:
            sys.stdout.flush()
            status, message = describe(_shortage_behind(error) or error)
            message, details = " ".join([message, *self._warnings]), users_traceback(error)
            self._channel.report(messages.Failed(message, details, status))
            return
        # Not before the load: this starts CUDA, and a script may first choose its cards.
        if self._gpu is not None and (warning := cuda.warning_if_unusable()):
            self._channel.report(messages.Warnings([warning]))
        _set_oom_score(500)
        size = 0
        if self._spec.reports_size:
            size = Footprint().of_workers([os.getpid()], with_files=False)
        self._channel.report(messages.Warnings(summary.get("warnings", [])))
        self._channel.report(messages.Loaded(loaded.capabilities(serving.supports_cancel), size))
        serving.run()

    def _set_up_process(self) -> None:
        spec = self._spec
        self._begin_loading()
        faulthandler.enable()
        faulthandler.register(frames.SHOW_STACK)
        log.setLevel(
            min(spec.settings.log_level, logging.ERROR)
        )  # The cause of a failure is never hidden.
        setup.set_up(spec)

    def _begin_loading(self) -> None:
        _set_oom_score(1000)
        log.handlers, log.propagate = [LogReports(self._channel)], False

    def _on_warmup_file(self, file: str) -> None:
        """The pool names it if the load fails, since a crash leaves us no last word."""
        self._channel.report(messages.WarmupStarted(file))

    def _load(self, metrics: Metrics, is_cold: bool) -> loading.Loaded:
        before = _import_time_variables()
        code = loading.import_code(self._spec)
        uses_default_loader = getattr(code, "model_fn", None) is None
        if self._spec.gpu_per_worker is None and uses_default_loader and self._isolate_gpu():
            # The import may have started CUDA, which reads its variable only once.
            log.info("The script has no model_fn, so it is imported again with only its own GPU.")
            self._go_cold()
        if not is_cold and (changed := dict(_import_time_variables() - before)):
            log.info(
                "The script sets %s, so it is imported again with a fresh torch. Set that in the "
                "endpoint's environment for a quicker start.", ", ".join(sorted(changed)),
            )  # fmt: skip
            self._go_cold()
        if code is None:  # Or the default predict_fn would have to, for each request.
            torch.set_grad_enabled(False)
        setup.export_import_paths(self._spec)
        return loading.load(self._spec, code, self._gpu, metrics, self._on_warnings)

    def _on_warnings(self, warnings: list[str]) -> None:
        self._warnings = warnings
        self._channel.report(messages.Warnings(warnings))


def _import_time_variables() -> set[tuple[str, str]]:
    return {pair for pair in os.environ.items() if _READ_AT_IMPORT.fullmatch(pair[0])}


def _shortage_behind(error: BaseException) -> OutOfResources | None:
    if isinstance(error, BlockingIOError):  # A failed fork raises it, but so does a busy lock.
        with contextlib.suppress(RuntimeError):
            check_room_for_threads(32)
            return None
    return shortage(error)


def _set_oom_score(score: int) -> None:
    """If the kernel must kill, let it take a loading worker first, and then any other."""
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text(str(score))


def main() -> None:
    """Where a cold worker goes on."""
    forking.exit_after(lambda: Startup(*json.loads(sys.argv[1])).run(is_cold=True))
