"""Run the builder in a process of its own, since exporters and compilers may crash or hang."""

import dataclasses
import os
import pickle
import subprocess
import sys
import time
from collections.abc import Callable, Mapping

from sageserve.cli.child import Echo
from sageserve.cli.optimize.job import BuildJob, Candidate
from sageserve.errors import ModelError
from sageserve.system import processes

OUT_OF_TIME = "out of time: raise --budget"

_MODULE = "sageserve.cli.optimize.builder.main"
_POLL_SECONDS = 0.2


@dataclasses.dataclass(frozen=True)
class BuilderProcess:
    """Starts the builder in a model's environment."""

    python: str | None  # The interpreter that has the model's requirements, if it has any.
    environ: Mapping[str, str]
    deadline: float
    echo: Echo  # With one, the process writes to this one's stderr.
    announce: Callable[[str], None]

    def build(self, job: BuildJob) -> None:
        """Give each candidate its artifact or its failure. A crash costs only its own candidate."""
        while left := [each for each in job.candidates if not job.has_finished(each)]:
            reason = OUT_OF_TIME
            if time.monotonic() < self.deadline:
                reason = self._run(dataclasses.replace(job, candidates=left))
            if job.refusal.exists():
                raise ModelError(
                    f"The model cannot be optimized, because {job.refusal.read_text()}."
                )
            if current := _first_unfinished(job):
                job.failure(current).write_text(reason)

    def _run(self, job: BuildJob) -> str:
        """Run one process to its end, and return why it may have left a candidate unfinished."""
        file, temp = job.work / "job.pickle", job.work / "temp"
        file.write_bytes(pickle.dumps(job))
        temp.mkdir(exist_ok=True)
        output = sys.stderr if self.echo else subprocess.DEVNULL
        environ = {**self.environ, "TMPDIR": str(temp), "PYTHONDONTWRITEBYTECODE": "1"}
        process = subprocess.Popen(
            processes.python_command(self.python or sys.executable, _MODULE, os.fspath(file)),
            env=processes.activated(environ, self.python),
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,  # The compilers that it starts are then killed with it.
            preexec_fn=processes.die_with_parent,
        )
        announced = None
        try:
            while (current := _first_unfinished(job)) and not job.refusal.exists():
                if current is not announced:
                    self.announce(f"Building {current.value}")
                    announced = current
                if process.poll() is not None:
                    return f"its build {processes.describe_exit(process.returncode)}: see --verbose"
                if time.monotonic() > self.deadline:
                    break
                time.sleep(_POLL_SECONDS)
            return OUT_OF_TIME
        finally:
            processes.kill_group(process.pid)
            process.wait()


def _first_unfinished(job: BuildJob) -> Candidate | None:
    return next((each for each in job.candidates if not job.has_finished(each)), None)
