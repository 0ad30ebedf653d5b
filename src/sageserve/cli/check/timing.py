"""Where the sample request's time goes."""

import shutil
from collections.abc import Mapping
from pathlib import Path

from sageserve.cli import terminal
from sageserve.cli.check import repeats
from sageserve.cli.child import Child
from sageserve.cli.sample import Sample
from sageserve.cli.source import Source, temp_folder
from sageserve.errors import SageserveError
from sageserve.logs import events


def hook_totals(child: Child) -> dict[str, float]:
    """The seconds that the server has spent in each hook so far."""
    samples = (s for s in child.samples() if s.name == "sageserve_hook_seconds_sum")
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
            repeats.send(child, sample)
            for _ in repeats.repeat(child, sample):
                pass
            child.invoke(sample)  # Its reply shows that those before it are saved.
        try:
            shutil.copyfile(temp / "profile", file)
        except OSError as error:
            raise SageserveError(f"Cannot write {file}: {error.strerror}.") from None
