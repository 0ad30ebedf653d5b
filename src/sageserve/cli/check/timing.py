"""Where the sample request's time goes."""

import shutil
import statistics
from collections.abc import Mapping
from pathlib import Path

from sageserve import events
from sageserve.cli import terminal
from sageserve.cli.child import Child
from sageserve.cli.sample import Sample
from sageserve.cli.source import Source, temp_folder
from sageserve.errors import SageserveError

_STILL_COLD = 5  # Repeats. Each worker has a first call, and TorchScript compiles in the second.


class HookTimes:
    """Make it after the first request, and tell it of each that follows."""

    def __init__(self, child: Child) -> None:
        self._child = child
        self._times: list[float] = []
        self._totals = {0: self._read()}  # By the number of requests counted until then.

    def count(self, seconds: float) -> None:
        self._times.append(seconds)
        if len(self._times) == _STILL_COLD:
            self._totals[_STILL_COLD] = self._read()

    def means(self) -> dict[str, object]:
        skipped = _STILL_COLD if len(self._times) > _STILL_COLD else 0
        times, before = self._times[skipped:], self._totals[skipped]
        spent = {hook: total - before.get(hook, 0) for hook, total in self._read().items()}
        return {
            "mean_seconds": statistics.mean(times),
            "hook_seconds": {hook: spent[hook] / len(times) for hook in spent if spent[hook]},
        }

    def _read(self) -> dict[str, float]:
        samples = (s for s in self._child.samples() if s.name == "sageserve_hook_seconds_sum")
        return {sample.labels["hook"]: sample.value for sample in samples}


def write_profile(source: Source, environ: Mapping[str, str], sample: Sample, file: Path) -> None:
    """On a server of its own, since profiling would spoil the other figures."""
    with temp_folder() as temp, terminal.spinner("Profiling the sample request"):
        ours = {
            events.PROFILE_VARIABLE: str(temp / "profile"),
            "SAGEMAKER_TS_MIN_WORKERS": "1",
            "SAGEMAKER_TS_MAX_WORKERS": "1",
            "SAGESERVE_WORKER_CONCURRENCY": "1",
        }
        with Child(source, {**environ, **ours}) as child:
            child.wait_until_ready()
            for _ in child.invoke_repeatedly(sample):
                pass
            child.invoke(sample)  # Its reply shows that those before it are saved.
        try:
            shutil.copyfile(temp / "profile", file)
        except OSError as error:
            raise SageserveError(f"Cannot write {file}: {error.strerror}.") from None
