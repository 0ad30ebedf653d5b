"""Variables that a user may expect to work, and that have no effect."""

import difflib
from collections.abc import Iterator, Mapping

from sageserve.config.settings import variables

IGNORED = {
    "SAGEMAKER_INFERENCE_ACCELERATOR_PRESENT": "Elastic Inference is not supported",
    "SM_TELEMETRY_LOG_REV_2022_12": "no telemetry is kept",
    "LOG_LOCATION": "logs go to standard output",
    "METRICS_LOCATION": "metrics are at /metrics",
}


def misspellings(environ: Mapping[str, str]) -> Iterator[str]:
    """A warning for each name that looks like one of ours and is not."""
    known = [variable.name for variable in variables().values()]
    for name in sorted(environ):
        if name in known:
            continue
        if name.upper().startswith("MMS_"):
            followed = ", ".join(each for each in known if each.startswith("MMS_"))
            yield f"{name} has no effect. Of Multi Model Server's variables, {followed} work here."
        elif name.upper().startswith(("SAGEMAKER_TS_", "SAGESERVE_")):
            nearest = difflib.get_close_matches(name.upper(), known, n=1, cutoff=0)[0]
            yield f"{name} is not a setting, so it has no effect. Did you mean {nearest}?"
