"""What SAGESERVE_SHARE_MODEL would save, found out by starting the server again with it."""

from collections.abc import Iterator, Mapping
from typing import Any

from sageserve.cli import terminal
from sageserve.cli.check import answers, repeats
from sageserve.cli.child import Child
from sageserve.cli.sample import Response, Sample
from sageserve.cli.source import Source
from sageserve.errors import SageserveError


def is_worth_trying(config: Mapping[str, Any], is_stock_worker: bool) -> bool:
    """Whether it is off only because the user's own code loads or runs the model."""
    is_open = config["sources"]["share_model"] == "default" and not config["share_model"]
    return is_open and config["max_workers"] > 1 and not config["gpu_ids"] and not is_stock_worker


def try_sharing(
    source: Source,
    environ: Mapping[str, str],
    load: Mapping[str, Any],
    sample: Sample | None,
    usual: Response | None,
) -> dict[str, Any]:
    """`load` has the facts of the run without it, and `usual` its answer, if that was steady."""
    workers = max(load["workers"], 2)  # A model that starts with one may grow.
    ours = {"SAGESERVE_SHARE_MODEL": "true"}
    if workers > load["workers"]:
        ours["SAGEMAKER_TS_MIN_WORKERS"] = str(workers)
        ours["SAGEMAKER_TS_MAX_WORKERS"] = str(load["max_workers"])
    try:
        with (
            terminal.spinner("Trying one copy of the weights for all workers"),
            Child(source, {**environ, **ours}) as child,
        ):
            child.wait_until_ready()
            if unsafe_reason := child.facts()["load"]["unsafe_reason"]:
                return {"obstacle": source.plain(unsafe_reason)}
            for reply in _replies(child, sample) if sample else ():
                if usual and not answers.are_alike(usual, reply):
                    return {"obstacle": "the sample request then gets another answer"}
            shared = int(child.metrics()["sageserve_model_memory_bytes"])
    except SageserveError as error:
        return {"obstacle": f"the trial failed: {str(error).rstrip('.')}"}
    unshared = load["worker_memory_bytes"] * workers // load["workers"]
    return {"workers": workers, "saved_bytes": unshared - shared}


def _replies(child: Child, sample: Sample) -> Iterator[Response]:
    """The same requests as in the run without sharing, so that the memory figures compare."""
    yield repeats.send(child, sample)
    yield from repeats.warm_up(child, sample)
    yield from repeats.repeat(child, sample)
