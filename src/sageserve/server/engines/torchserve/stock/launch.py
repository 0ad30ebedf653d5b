"""Runs TorchServe's own worker as it is, and tells the engine how its load goes.

The JVM cannot be asked: it loses a failed worker's traceback, and misses an asynchronous load.
This is copied into the JVM's home, and runs as a bare script in the staged model's folder.
"""

import faulthandler
import importlib.util
import json
import logging
import os
import runpy
import socket
import sys
import traceback
from pathlib import Path
from typing import Any

from sageserve.backends.guards import pickles, tracebacks
from sageserve.errors import FAILED_ALLOCATION, text_of
from sageserve.system import processes
from sageserve.worker.spawn import shutdown

PLAN = "sageserve-worker.json"


def _enter_environment(plan: dict[str, Any]) -> None:
    if (python := plan["python"]) and python != sys.executable:
        os.execve(python, [python, *sys.argv], processes.activated(os.environ, python))
    # The JVM knows the cards only by number.
    numbers = os.environ.pop("CUDA_VISIBLE_DEVICES", "")
    visible = plan["visible"]
    if plan["cards"]:
        visible = ",".join(plan["cards"][int(number)] for number in numbers.split(","))
    if visible is not None:
        os.environ["CUDA_VISIBLE_DEVICES"] = visible


def _run(engine: socket.socket) -> None:
    def tell(event: str, **facts: Any) -> None:
        engine.sendall(json.dumps({"event": event, **facts}).encode() + b"\n")

    def tell_failure(error: BaseException) -> None:
        # After any failed import, the loader looks for a built-in handler, and fails on that.
        if isinstance(error, ImportError) and "ts.torch_handler" in str(error):
            error = error.__context__ or error
        details = "".join(traceback.format_exception(error))[-10_000:].rstrip()
        text = text_of(error)
        is_full = isinstance(error, MemoryError) or FAILED_ALLOCATION.search(text)
        message = f"{type(error).__name__}: {text:.2000}"
        tell("failed", status=507 if is_full else 500, message=message, details=details)

    def on_log(record: logging.LogRecord) -> bool:
        if record.pathname == worker and record.exc_info and record.exc_info[1]:
            tell_failure(record.exc_info[1])
        return True

    def answer_load(code: int, message: str) -> Any:
        if code == 200:
            tell("loaded")
        return encode(code, message)

    port = sys.argv[sys.argv.index("--sock-name") + 1].rpartition(".")[2]
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    tell("started", id=Path.cwd().stem, port=int(port), pid=os.getpid(), ranks=ranks)
    if not engine.recv(1):
        return
    try:
        from ts.protocol import otf_message_handler as protocol

        spec = importlib.util.find_spec("ts.model_service_worker")
        worker, encode = str(spec and spec.origin), protocol.create_load_model_response
        protocol.create_load_model_response = answer_load
        logging.root.addFilter(on_log)
        pickles.install()
        tracebacks.install()
        runpy.run_path(worker, run_name="__main__")
    except BaseException as error:
        tell_failure(error)
        raise


if __name__ == "__main__":
    plan = json.loads(Path(PLAN).read_bytes())
    _enter_environment(plan)
    processes.mark_descendants()
    with socket.socket(socket.AF_UNIX) as engine:
        engine.connect(plan["socket"])
        os.register_at_fork(after_in_child=engine.close)  # Its end must mean ours.
        faulthandler.enable(engine.fileno())
        with shutdown.on_request():
            _run(engine)
