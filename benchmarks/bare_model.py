"""The model in a loop with no server, which takes its turns as a server's caller does."""

import contextlib
import subprocess

from benchmarks import contenders
from benchmarks.plan import BARE_MODEL, Failed


class BareModel(contextlib.ExitStack):
    """One process of `servers/bare.py` for each worker. Use it in a `with`."""

    def __init__(self, workload):
        super().__init__()
        command, settings = contenders.single_model(BARE_MODEL, workload)
        variables = contenders.variables(BARE_MODEL, settings)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self._loops = [
            self.enter_context(subprocess.Popen(command, env=variables, **pipes))
            for _ in range(workload.workers)
        ]
        self.load(1)

    def load(self, seconds, connections=None):
        try:
            for loop in self._loops:
                print(seconds, file=loop.stdin, flush=True)
            rate = sum(float(loop.stdout.readline()) for loop in self._loops)
        except (BrokenPipeError, ValueError):
            raise Failed("The bare model's loop ended early.") from None
        return {"rate": rate, "answers": rate * seconds}

    def ask(self):
        """Do nothing, since the loops leave no request behind."""
