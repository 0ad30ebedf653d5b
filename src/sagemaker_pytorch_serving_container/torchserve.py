"""Starting the server from an entrypoint script."""

import os
import signal
import site
import sys
from typing import NoReturn

from sageserve.config.settings import BUILT_IN_SERVICE
from sageserve.system.processes import python_command

DEFAULT_TS_MODEL_NAME = "model"
DEFAULT_HANDLER_SERVICE = BUILT_IN_SERVICE

_BUILT_IN = (DEFAULT_HANDLER_SERVICE, os.path.join(os.path.dirname(__file__), "handler_service.py"))


def start_torchserve(handler_service: str = DEFAULT_HANDLER_SERVICE) -> NoReturn:
    """Replace this process with the `serve` command.

    `handler_service` is a module name or a file path. SAGEMAKER_HANDLER overrules it.

    The caller's process is unfit to serve in. The Deep Learning Container's script holds torch in
    memory, reaps every child so that failures read as successes, and lingers without a server if
    we return.
    """
    environ = dict(os.environ)
    handler = environ.pop("SAGEMAKER_HANDLER", "").strip() or str(handler_service)
    if handler not in _BUILT_IN:
        # Workers run in the model's folder, and would not look where the caller does.
        is_file = os.path.isfile(handler.partition(":")[0])
        environ["SAGEMAKER_HANDLER"] = os.path.abspath(handler) if is_file else handler
        environ["PYTHONPATH"] = os.pathsep.join(_own_import_paths(environ.get("PYTHONPATH", "")))

    sys.stdout.flush()
    sys.stderr.flush()
    # A signal mask survives exec. Replace the caller's, and block a stop until `serve` handles it.
    signal.pthread_sigmask(signal.SIG_SETMASK, {signal.SIGTERM, signal.SIGINT})
    os.execve(sys.executable, python_command(sys.executable, "sageserve.entrypoint"), environ)


def _own_import_paths(python_path: str) -> list[str]:
    """List the caller's import paths without Python's own, which would hide a model's packages."""
    pythons = (os.path.dirname(os.__file__), *site.getsitepackages(), site.getusersitepackages())
    added = [os.path.abspath(path) for path in sys.path if not path.startswith(pythons)]
    return list(dict.fromkeys(filter(os.path.exists, [*added, *python_path.split(os.pathsep)])))
