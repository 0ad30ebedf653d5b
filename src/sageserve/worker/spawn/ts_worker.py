"""Runs TorchServe's own worker unchanged, and tells the engine how its load goes.

The JVM cannot be asked: it loses a failed worker's traceback, and misses an asynchronous load.
This file is copied into the JVM's home, and runs as a bare script in the staged model's folder.
"""

import faulthandler
import importlib.util
import logging
import os
import runpy
import socket
import sys
import traceback
from pathlib import Path
from typing import Any

from sageserve.backends import guards
from sageserve.errors import FAILED_ALLOCATION, text_of
from sageserve.protocol import lifecycle, messages
from sageserve.system import processes
from sageserve.worker.spawn import shutdown


def _enter_environment(plan: lifecycle.StockPlan) -> None:
    """Switch to the model's own Python, and turn the JVM's numbers for GPUs into their names."""
    if plan.python and plan.python != sys.executable:
        environment = processes.activated(os.environ, plan.python)
        os.execve(plan.python, [plan.python, *sys.argv], environment)
    numbers = os.environ.pop("CUDA_VISIBLE_DEVICES", "")
    visible = plan.visible_devices
    if plan.gpus:
        visible = ",".join(plan.gpus[int(number)] for number in numbers.split(","))
    if visible is not None:
        os.environ["CUDA_VISIBLE_DEVICES"] = visible


def _describe_failure(error: BaseException) -> messages.Failed:
    # After any failed import, TorchServe's loader looks for a built-in handler, and fails on that.
    if isinstance(error, ImportError) and "ts.torch_handler" in str(error):
        error = error.__context__ or error
    details = "".join(traceback.format_exception(error))[-10_000:].rstrip()
    text = text_of(error)
    status = 507 if isinstance(error, MemoryError) or FAILED_ALLOCATION.search(text) else 500
    return messages.Failed(f"{type(error).__name__}: {text:.2000}", details, status)


def _run_worker(engine: socket.socket) -> None:
    """Run the worker, which shows a failed load only in its log, and a good one in its reply."""

    def report(message: messages.Report) -> None:
        engine.sendall(messages.encode(message) + b"\n")

    def on_log(record: logging.LogRecord) -> bool:
        if record.pathname == worker_file and record.exc_info and record.exc_info[1]:
            report(_describe_failure(record.exc_info[1]))
        return True

    def answer_load(code: int, message: str) -> Any:
        if code == 200:
            report(messages.Loaded(messages.Capabilities("native", steps=())))
        return create_response(code, message)

    try:
        from ts.protocol import otf_message_handler as otf

        spec = importlib.util.find_spec("ts.model_service_worker")
        worker_file = str(spec and spec.origin)
        create_response = otf.create_load_model_response
        otf.create_load_model_response = answer_load
        logging.root.addFilter(on_log)
        guards.install()
        runpy.run_path(worker_file, run_name="__main__")
    except BaseException as error:
        report(_describe_failure(error))
        raise


if __name__ == "__main__":
    plan = lifecycle.decode(Path(lifecycle.STOCK_PLAN_FILE).read_bytes())
    assert isinstance(plan, lifecycle.StockPlan)
    _enter_environment(plan)
    processes.mark_descendants()
    port = int(sys.argv[sys.argv.index("--sock-name") + 1].rpartition(".")[2])
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    started = lifecycle.StockStarted(Path.cwd().stem, port, os.getpid(), ranks)
    with socket.socket(socket.AF_UNIX) as engine:
        engine.connect(plan.socket)
        # The engine sees our end when the socket closes, so no child may hold it open.
        os.register_at_fork(after_in_child=engine.close)
        faulthandler.enable(engine.fileno())
        with shutdown.on_request():
            engine.sendall(lifecycle.encode(started) + b"\n")
            if engine.recv(1):  # The pool says when the load may begin.
                _run_worker(engine)
