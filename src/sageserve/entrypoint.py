"""The `serve` command."""

import os
import signal
import sys
import traceback
from typing import NoReturn

from sageserve.errors import SageserveError, shortage
from sageserve.logs import output
from sageserve.system.processes import STOP_SIGNALS

_USAGE = """\
usage: serve [serve]

Serves the model in /opt/ml/model on port 8080, as Amazon SageMaker expects.
All settings are environment variables: `sageserve config` lists them."""


def main() -> NoReturn:
    """Run the server, and exit with a code that says why it ended."""
    # SageMaker adds the word `serve` to whatever the image's entrypoint is.
    arguments = [word for word in sys.argv[1:] if word != "serve"]
    if arguments:
        wants_help = arguments[0] in ("-h", "--help")
        print(_USAGE, file=sys.stdout if wants_help else sys.stderr)
        sys.exit(0 if wants_help else 2)
    # Fill closed standard streams, or a socket would get such a number and receive our output.
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(fd, True)
    os.close(fd)
    # Block stop signals until the server handles them, so that an early stop is a clean one too.
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # If ignored, it would hide every exit code.
    if os.getpid() == 1 and (server_pid := os.fork()):
        _act_as_init(server_pid)

    from sageserve.server.main import run

    handler = output.start()
    code = 0
    try:
        run(os.environ)
        handler.finish()
    except Exception as raised:
        error = raised if isinstance(raised, SageserveError) else _explain(raised)
        lines = str(error).splitlines()
        details = error.details.rstrip() or (str(error) if len(lines) > 1 else "")
        output.finish_with_failure(handler, details, " ".join(map(str.strip, lines)))
        code = error.exit_code
    os._exit(code)  # Do not wait for a thread that is still unpacking or downloading.


def _explain(fault: Exception) -> SageserveError:
    """Turn an unexpected exception into an error for the user, with its traceback for the log."""
    message = str(shortage(fault) or f"A fault in sageserve: {fault!r}")
    return SageserveError(message, "".join(traceback.format_exception(fault)))


def _act_as_init(server_pid: int) -> NoReturn:
    """Forward signals and reap orphans, as PID 1 must, until the server has ended.

    The server is a child and not PID 1 itself, so that this wait takes no exit code from it.
    """
    for number in STOP_SIGNALS:
        signal.signal(number, lambda received, _: os.kill(server_pid, received))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    while (ended := os.wait())[0] != server_pid:
        pass
    code = os.waitstatus_to_exitcode(ended[1])
    os._exit(code if code >= 0 else 128 - code)
