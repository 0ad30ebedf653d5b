"""A worker from its fork to its first request: set up the process, load the model, report."""

import contextlib
import json
import os
import pickle
import re
import sys
from pathlib import Path
from types import ModuleType
from typing import NoReturn

import torch

from sageserve.backends import cuda, loader
from sageserve.backends.failures import describe, users_traceback
from sageserve.backends.script import importer
from sageserve.errors import OutOfResources, shortage
from sageserve.logs import events
from sageserve.logs.loggers import log
from sageserve.protocol import messages
from sageserve.protocol.spec import WorkerSpec
from sageserve.system.memory import Footprint
from sageserve.system.processes import activated, python_command
from sageserve.system.tasks import check_room_for_threads
from sageserve.worker import setup, trimmer
from sageserve.worker.channel import LogForwarder, WorkerEnd
from sageserve.worker.diagnostics.profiler import Profiler
from sageserve.worker.loop import WorkerLoop
from sageserve.worker.metrics import Metrics
from sageserve.worker.spawn import forking, shutdown
from sageserve.worker.spawn.held_modules import HeldModules
from sageserve.worker.spawn.template import TemplateProcess
from sageserve.worker.warmup import Warmup

# torch and its maths libraries read these variables once, and the fork server has made them do so.
# Other KMP_ and MKL_ names are left out: scikit-learn's import, for one, sets some harmless ones.
_READ_AT_IMPORT = re.compile(
    r"G?OMP_\w+|(MKL|OPENBLAS)_NUM_THREADS|MKL_(DYNAMIC|CBWR)|KMP_(AFFINITY|BLOCKTIME)"
    r"|(PY)?TORCH_(JIT|TENSOREXPR)\w*|TORCH_LOGS"
)


class Startup:
    """Takes a new process through its model's load, and on to serving.

    A worker usually goes on in its fork, where torch is imported already. If that torch does not
    suit the model, it execs a fresh interpreter and starts again.
    """

    def __init__(self, spec_path: str, gpu: int | None, is_isolated: bool, *fds: int) -> None:
        """`fds` are the channel's two sockets. A template has a third, to announce its forks on."""
        self._spec_path = spec_path
        self._spec: WorkerSpec = pickle.loads(Path(spec_path).read_bytes())
        self._gpu = gpu
        self._is_isolated = is_isolated  # The other GPUs are hidden from this process.
        self._fds = fds
        self._is_template = len(fds) > 2
        self._pid = os.getpid()
        self._channel = WorkerEnd(*fds[:2])
        self._first_folder = os.getcwd()
        self._first_python_path = os.environ.get("PYTHONPATH", "")
        self._script_warnings: list[str] = []
        self._template_pid: int | None = None
        self._is_forked = False  # Whether torch was imported by the fork server.
        self._held = HeldModules()  # A fresh interpreter holds no modules.

    def run_forked(self, held: HeldModules) -> None:
        """Start in the fork server's fork, which has these modules ready for their import."""
        spec = self._spec
        self._held, self._is_forked = held, True
        if spec.gpu_per_worker:
            self._isolate_gpu()
        if spec.hides_gpus:
            os.environ["CUDA_VISIBLE_DEVICES"] = ""
        if spec.threads:  # On a multi-model endpoint, the count may differ from the fork server's.
            os.environ["OMP_NUM_THREADS"] = str(spec.threads)
            if spec.threads != torch.get_num_threads():
                torch.set_num_threads(spec.threads)
        if importer.own_modules(importer.leading_paths(spec.import_paths)) & {"numpy", "torch"}:
            setup.export_import_paths(spec)
            self._exec_fresh_python()
        if spec.python:
            self._exec_fresh_python()
        self.run()

    def run(self) -> None:
        """Load the model and serve it, or report why it cannot be loaded."""
        with shutdown.on_request():
            try:
                self._load_and_serve()
            except shutdown.StopRequested:
                raise
            except SystemExit:  # The load has failed, or a hook has called `sys.exit`.
                if os.getpid() == self._pid:  # A script's own fork must not run the exit hooks.
                    shutdown.prepare_own_exit()
                raise

    def _load_and_serve(self) -> NoReturn:
        try:
            model, loop, capabilities = self._get_ready()
        except shutdown.StopRequested:
            raise
        except BaseException as error:
            sys.stdout.flush()
            status, message = describe(_shortage_behind(error) or error)
            message = " ".join([message, *self._script_warnings])
            self._channel.report(messages.Failed(message, users_traceback(error), status))
            raise SystemExit(1) from None
        self._report_loaded(model, capabilities)
        loop.serve()

    def _get_ready(self) -> tuple[loader.LoadedModel, WorkerLoop, messages.Capabilities]:
        """Take every step whose failure is a failed load."""
        spec = self._spec
        self._begin_loading()
        setup.prepare_for_script(spec)
        # The server also sets this toolkit for an adapter whose base it has found.
        trims_memory = spec.settings.multi_model and spec.settings.toolkit == "huggingface"
        if trims_memory:
            trimmer.prepare()
            if spec.adapter_base:  # The cache would outweigh the adapter.
                trimmer.limit_kernel_cache()
        metrics = Metrics(spec.name, spec.settings.metrics_config)
        metrics.call_when_full(lambda: self._report_samples(metrics))
        warmup = Warmup(spec)
        profile_file = os.getenv(events.PROFILE_VARIABLE)
        profiler = Profiler(profile_file) if profile_file else None
        if self._is_template:
            model = self._load_as_template(metrics)
        else:
            model = self._load(metrics)
            self._report_load_metrics(model, metrics)
        if spec.keeps_freed_memory:
            setup.keep_freed_memory()
        warmup.run(model, lambda file: self._channel.report(messages.WarmupStarted(file)))
        if trims_memory:
            trimmer.start()
        metrics.take_pending()  # What the warm-up has recorded does not count.
        loop = WorkerLoop(self._channel, model, model.error_policy)
        return model, loop, loop.start_threads(spec, profiler)

    def _begin_loading(self) -> None:
        """Make this process the kernel's first choice to kill, and send its log to the pool."""
        setup.set_oom_score(setup.OOM_SCORE_LOADING)
        log.handlers, log.propagate = [LogForwarder(self._channel)], False

    def _load(self, metrics: Metrics) -> loader.LoadedModel:
        """Import the user's code and load the model. Either may call for a fresh Python."""
        spec = self._spec
        with self._held.watching(self._start_without_preload):
            code = self._import_code()
            self._held.check()  # A script may not import transformers before its first request.
            if code is None:  # The default predict then need not turn gradients off each time.
                torch.set_grad_enabled(False)
            setup.export_import_paths(spec)
            context = loader.make_context(spec, code, self._gpu, metrics)
            return loader.load_backend(spec, code, context, self._warn_of_script)

    def _import_code(self) -> ModuleType | None:
        """Import the script or handler, and exec if that shows the forked torch to be unfit."""
        spec, before = self._spec, _import_time_variables()
        code = loader.import_code(spec)
        uses_default_loader = getattr(code, "model_fn", None) is None
        if spec.gpu_per_worker is None and uses_default_loader and self._isolate_gpu():
            # The import may have started CUDA, which reads its variable only once.
            log.info("The script has no model_fn, so it is imported again with only its own GPU.")
            self._exec_fresh_python()
        if self._is_forked and (changed := dict(_import_time_variables() - before)):
            log.info(
                "The script sets %s, so it is imported again with a fresh torch. Set that in the "
                "endpoint's environment for a quicker start.",
                ", ".join(sorted(changed)),
            )
            self._exec_fresh_python()
        return code

    def _start_without_preload(self, change: str) -> NoReturn:
        """Exec, since the script has changed what the preloaded transformers has already read."""
        text = (
            "The model %s, so it starts again without the preloaded transformers, which is slower."
        )
        log.info(text, change)
        # The model's own modules must not come before the standard library's in a new interpreter.
        os.environ["PYTHONPATH"] = self._first_python_path
        self._exec_fresh_python()

    def _load_as_template(self, metrics: Metrics) -> loader.LoadedModel:
        """Load the model, and fork workers from it. This returns only in those workers."""
        template = TemplateProcess(self._channel, self._fds[2])
        with template.on_one_thread():
            model = self._load(metrics)
        if unsafe_reason := template.unsafe_reason():
            self._channel.report(messages.Unshared(unsafe_reason))
            shutdown.wait_for_request()
        self._report_load_metrics(model, metrics)
        setup.set_oom_score(setup.OOM_SCORE_TEMPLATE)
        self._channel = template.fork_workers()
        self._template_pid, self._pid = self._pid, os.getpid()
        self._begin_loading()
        return model

    def _warn_of_script(self, warnings: list[str]) -> None:
        self._script_warnings = warnings
        self._channel.report(messages.Warnings(warnings))

    def _report_samples(self, metrics: Metrics) -> None:
        self._channel.report(messages.Samples(metrics.take_pending()))

    def _report_load_metrics(self, model: loader.LoadedModel, metrics: Metrics) -> None:
        self._report_samples(metrics)
        self._channel.report(messages.LoadTimes(model.load_seconds))

    def _report_loaded(
        self, model: loader.LoadedModel, capabilities: messages.Capabilities
    ) -> None:
        warnings = list(model.warnings)
        # This check starts CUDA, so it cannot come before the load, where a script may choose GPUs.
        if self._gpu is not None and (warning := cuda.warning_if_unusable()):
            warnings.insert(0, warning)
        self._channel.report(messages.Warnings(warnings))
        setup.set_oom_score(setup.OOM_SCORE_SERVING)
        size, pid = 0, os.getpid()
        if self._spec.reports_size:
            size = Footprint.for_worker(pid, self._template_pid).of_workers([pid])
        self._channel.report(messages.Loaded(capabilities, size))

    def _isolate_gpu(self) -> bool:
        """Hide every GPU but this worker's, which becomes id 0. Return whether that was needed."""
        if self._gpu is None or self._is_isolated:
            return False
        os.environ["CUDA_VISIBLE_DEVICES"] = self._spec.gpus[self._gpu]
        self._gpu, self._is_isolated = 0, True
        return True

    def _exec_fresh_python(self) -> NoReturn:
        """Replace this process with a new interpreter, which goes on in `main`."""
        for fd in self._fds:
            os.set_inheritable(fd, True)
        os.chdir(self._first_folder)
        sys.stdout.flush()
        state = json.dumps([self._spec_path, self._gpu, self._is_isolated, *self._fds])
        command = python_command(self._spec.python or sys.executable, __name__, state)
        os.execve(command[0], command, activated(os.environ, self._spec.python))


def _import_time_variables() -> set[tuple[str, str]]:
    return {pair for pair in os.environ.items() if _READ_AT_IMPORT.fullmatch(pair[0])}


def _shortage_behind(error: BaseException) -> OutOfResources | None:
    """Explain a failed load by the resource that has run out, if one has."""
    if isinstance(error, BlockingIOError):  # A failed fork raises it, but so does a busy lock.
        with contextlib.suppress(RuntimeError):
            check_room_for_threads(32)
            return None
    return shortage(error)


def main() -> None:
    """Go on with the start of a worker that has exec'd a fresh interpreter."""
    forking.exit_after(lambda: Startup(*json.loads(sys.argv[1])).run())
