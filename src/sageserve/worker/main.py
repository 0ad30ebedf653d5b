"""A worker from its birth to its first batch: set up the process, load the model, report."""

import contextlib
import faulthandler
import json
import logging
import os
import re
import sys
from pathlib import Path
from typing import Any, NoReturn

import torch
import ts
import yaml
from ts.context import Context

from sageserve import wire
from sageserve.errors import ModelError, OutOfResources, needs_direct_engine, shortage
from sageserve.footprint import Footprint
from sageserve.handler import batching, cuda, scope, script
from sageserve.handler.failures import describe, users_traceback
from sageserve.handler.log import log
from sageserve.handler.options import Options
from sageserve.handler.pipeline import Pipeline
from sageserve.processes import activated, python_command
from sageserve.threads import check_room_for_threads
from sageserve.worker import environment, forking, native
from sageserve.worker.channel import LogReports, WorkerEnd
from sageserve.worker.loop import report_metrics
from sageserve.worker.metrics import Metrics
from sageserve.worker.serving import Serving
from sageserve.worker.template import TemplateProcess
from sageserve.worker.warmup import Warmup

# torch and its maths libraries read these once, as they are imported.
# Not every KMP_ and MKL_ name: importing scikit-learn, for one, sets some that do not matter.
_READ_AT_IMPORT = re.compile(
    r"G?OMP_\w+|(MKL|OPENBLAS)_NUM_THREADS|MKL_(DYNAMIC|CBWR)|KMP_(AFFINITY|BLOCKTIME)"
    r"|PYTORCH_JIT|TORCH_LOGS"
)


class Startup:
    """A *warm* worker runs in the fork. A *cold* one goes on to exec Python anew."""

    def __init__(self, spec_path: str, gpu: int | None, *fds: int) -> None:
        """`fds` are the channel's two. With a third, for births, this process is a template."""
        self._spec_path = spec_path
        self._spec = wire.WorkerSpec(**json.loads(Path(spec_path).read_bytes()))
        self._gpu = gpu
        self._fds = fds
        self._channel = WorkerEnd(*fds[:2])
        self._births = fds[2] if fds[2:] else None
        self._first_folder = os.getcwd()
        self._warnings: list[str] = []  # About the script.
        self._pipeline: Pipeline | None = None  # Unless a handler takes its place.

    def run_warm(self) -> None:
        spec = self._spec
        if spec.own_gpu and self._gpu is not None:
            os.environ["CUDA_VISIBLE_DEVICES"], self._gpu = spec.own_gpu[self._gpu], 0
        if spec.hides_gpus:
            os.environ["CUDA_VISIBLE_DEVICES"] = ""
        if spec.threads:  # On a multi-model endpoint, it may differ from the fork server's.
            os.environ["OMP_NUM_THREADS"] = str(spec.threads)
            if spec.threads != torch.get_num_threads():
                torch.set_num_threads(spec.threads)
        if script.own_modules(script.leading(spec.import_paths)) & {"numpy", "torch"}:
            environment.export_import_paths(spec)
            self._go_cold()
        if spec.python:
            self._go_cold()
        self.run(is_cold=False)

    def _go_cold(self) -> NoReturn:
        for fd in self._fds:
            os.set_inheritable(fd, True)
        os.chdir(self._first_folder)
        sys.stdout.flush()
        state = json.dumps([self._spec_path, self._gpu, *self._fds])
        command = python_command(self._spec.python or sys.executable, __name__, state)
        os.execve(command[0], command, activated(os.environ, self._spec.python))

    def run(self, is_cold: bool) -> None:
        try:
            self._set_up_process()
            metrics = Metrics(self._spec.name, self._spec.metrics_config)
            warmup = Warmup(self._spec)
            if self._births is None:
                context, runner, summary = self._load(metrics, is_cold)
                report_metrics(self._channel, metrics.pending)
            else:
                template = TemplateProcess(self._channel, self._births)
                with template.on_one_thread():
                    context, runner, summary = self._load(metrics, is_cold)
                if obstacle := template.obstacle():
                    self._channel.report("unshared", reason=obstacle)
                    return
                report_metrics(self._channel, metrics.pending)
                _set_oom_score(0)  # Its end would free nothing.
                self._channel = template.fork_workers()
                self._begin_loading()
            scope.extend(
                context,
                is_concurrent=self._spec.places > 1,
                has_sessions=self._spec.has_sessions,
                has_stream_fn="stream_fn" in summary["hooks"],
            )
            warmup.run(runner, summary["joins"], context, self._on_warmup_file)
            metrics.pending.clear()
            serving = Serving(self._channel, self._spec, context, self._pipeline, metrics.pending)
            serving.start_threads(runner, summary["joins"])
        except BaseException as error:
            sys.stdout.flush()
            status, message = describe(_shortage_behind(error) or error)
            message, details = " ".join([message, *self._warnings]), users_traceback(error)
            self._channel.report("failed", status=status, message=message, details=details)
            return
        # Not before the load: this starts CUDA, and a script may first choose its cards.
        if self._gpu is not None and (warning := cuda.warning_if_unusable()):
            self._channel.report("checked", warnings=[warning])
        _set_oom_score(500)
        size = 0
        if self._spec.reports_size:
            size = Footprint().of_workers([os.getpid()], with_files=False)
        self._channel.report("loaded", size=size, listens=serving.listens, **summary)
        serving.run()

    def _set_up_process(self) -> None:
        spec = self._spec
        self._begin_loading()
        faulthandler.enable()
        faulthandler.register(wire.SHOW_STACK)
        log.setLevel(min(spec.log_level, logging.ERROR))  # The cause of a failure is never hidden.
        environment.set_up(spec)

    def _begin_loading(self) -> None:
        _set_oom_score(1000)
        log.handlers, log.propagate = [LogReports(self._channel)], False

    def _on_warmup_file(self, file: str) -> None:
        """The pool names it if the load fails, since a crash leaves us no last word."""
        self._channel.report("warming", file=file)

    def _load(self, metrics: Metrics, is_cold: bool) -> tuple[Any, batching.Runner, dict[str, Any]]:
        spec = self._spec
        handler, module = spec.handler, None
        before = _import_time_variables()
        if handler is not None:
            handler = script.import_handler(handler)
        elif spec.module:
            module = script.import_script(spec.module, spec.script_file)
        if not is_cold and (changed := dict(_import_time_variables() - before)):
            log.info(
                "The script sets %s, so it is imported again with a fresh torch. Set that in the "
                "endpoint's environment for a quicker start.", ", ".join(sorted(changed)),
            )  # fmt: skip
            self._go_cold()
        environment.export_import_paths(spec)

        if handler is not None:
            if spec.module:  # A handler service looks for the script itself, by this name.
                os.environ["SAGEMAKER_PROGRAM"] = spec.module
            runner = native.NativeRunner(spec, handler, self._gpu, metrics)
            joins = not spec.is_service  # A `Transformer` mixes up a batch's headers.
            return runner.context, runner, {"hooks": [], "mode": "native", "joins": joins}

        own = yaml.safe_load(Path(spec.config_file).read_bytes()) if spec.config_file else None
        context = Context(
            spec.name, spec.model_dir, None, spec.batch_size, self._gpu, ts.__version__,
            spec.limit_image_pixels, metrics, (own or {}) | spec.config_keys,
        )  # fmt: skip
        options = Options(**spec.options)
        pipeline = self._pipeline = Pipeline(module, context, options)
        # Before the load, since a misspelt model_fn is a likely reason for it to fail.
        self._warnings = pipeline.warnings
        self._channel.report("imported", warnings=self._warnings)
        if "stream_fn" in pipeline.hooks and not spec.is_direct:
            raise ModelError(needs_direct_engine("The script's stream_fn"))
        pipeline.load()
        mode, run, notes = batching.choose(pipeline, options.batch_mode, spec.batch_size)
        summary = {"hooks": list(pipeline.hooks), "mode": mode, "joins": mode != "loop"}
        summary["task"] = pipeline.huggingface and pipeline.huggingface.task
        return context, run, summary | {"warnings": notes}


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
