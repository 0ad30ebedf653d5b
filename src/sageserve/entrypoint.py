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
    # SageMaker adds the word `serve` to whatever the image's entrypoint is.
    arguments = [word for word in sys.argv[1:] if word != "serve"]
    if arguments:
        wanted = arguments[0] in ("-h", "--help")
        print(_USAGE, file=sys.stdout if wanted else sys.stderr)
        sys.exit(0 if wanted else 2)
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:  # Or a socket would pass for closed output.
        os.set_inheritable(fd, True)
    os.close(fd)
    # Held until the supervisor can take them, so that an early stop is as clean as a late one.
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # If ignored, it would hide every exit code.
    if os.getpid() == 1 and (supervisor := os.fork()):
        _act_as_init(supervisor)

    from sageserve.server.main import run

    code, handler = 0, output.start()
    try:
        run(os.environ)
        handler.finish()
    except Exception as raised:
        error = raised if isinstance(raised, SageserveError) else _explain(raised)
        lines = str(error).splitlines()
        details = error.details.rstrip() or (str(error) if len(lines) > 1 else "")
        output.finish_with_failure(handler, details, " ".join(map(str.strip, lines)))
        code = error.exit_code
    os._exit(code)  # A thread may still be unpacking or downloading.


def _explain(fault: Exception) -> SageserveError:
    error = SageserveError(str(shortage(fault) or f"A fault in sageserve: {fault!r}"))
    error.details = "".join(traceback.format_exception(fault))
    return error


def _act_as_init(supervisor: int) -> NoReturn:
    """As PID 1, reap orphans here, so that the supervisor's own waits stay its own."""
    for number in STOP_SIGNALS:
        signal.signal(number, lambda received, _: os.kill(supervisor, received))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    while (ended := os.wait())[0] != supervisor:
        pass
    code = os.waitstatus_to_exitcode(ended[1])
    os._exit(code if code >= 0 else 128 - code)
