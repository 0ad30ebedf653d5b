"""Take a model through what SageMaker would, and write down what happens."""

import io
import os
import re
import shutil
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from multiprocessing.pool import AsyncResult, ThreadPool
from pathlib import Path
from typing import Any

from sageserve.cli import limits, terminal
from sageserve.cli.check import dependencies
from sageserve.cli.child import Child
from sageserve.cli.model_folder import ModelFolder, file_states, open_model, temp_folder
from sageserve.cli.sample import Response, Sample
from sageserve.cli.terminal import counted, duration, size
from sageserve.config.settings import Settings
from sageserve.errors import SageserveError
from sageserve.logs import events
from sageserve.models.files import name_some, walk
from sageserve.system import processes

STEPS = ("layout", "requirements", "load", "ping", "request", "stop")

_ASYNCHRONOUS = "or use an asynchronous endpoint"


@dataclass
class Report:
    steps: dict[str, dict[str, Any]] = field(default_factory=dict)  # The facts of each that passed.
    warnings: list[str] = field(default_factory=list)
    failed_step: str | None = None
    error: SageserveError | None = None


def examine(
    model: Path,
    environ: Mapping[str, str],
    settings: Settings,
    sample: Sample | None,
    in_image: Sequence[str],
    profile: Path | None,
    echo: Callable[[str], None] | None,
) -> Report:
    report = Report()
    try:
        with open_model(model) as source:
            before = file_states(source.folder)
            with Child(source, environ, echo) as child:
                rehearsal = _Rehearsal(report, source, child, in_image, settings.batch_transform)
                rehearsal.run(sample)
                config, load = child.facts()["config"], report.steps["load"]
            _judge_files(report, source, before)
            if profile and sample:
                write_profile(source, environ, sample, profile)
                report.steps["request"]["profile"] = str(profile)
            if is_worth_trying(config, settings.stock_worker):
                usual = rehearsal.steady_reply
                load["if_shared"] = try_sharing(source, environ, load, sample, usual)
    except SageserveError as error:
        left = [
            step for step in STEPS if step not in report.steps and (sample or step != "request")
        ]
        # Without Java, for one, the server never comes to look at the model.
        never_began = not report.steps and error.exit_code == SageserveError.exit_code
        report.failed_step = "start" if never_began else next(iter(left), "stop")
        report.error = error
    return report


class _Rehearsal:
    def __init__(
        self,
        report: Report,
        source: ModelFolder,
        child: Child,
        in_image: Sequence[str],
        is_batch_job: bool,
    ) -> None:
        self.steady_reply: Response | None = None  # What the sample got every time.
        self._is_batch_job = is_batch_job
        self._in_image = in_image
        self._steps = report.steps
        self._warnings = report.warnings
        self._source = source
        self._child = child

    def run(self, sample: Sample | None) -> None:
        child = self._child
        try:
            self._start()
            self._ping()
            if sample:
                self._request(sample)
            self._measure_memory()
            self._stop()
        except SageserveError as error:
            child.stop_and_explain(error)
            raise
        finally:
            self._warnings[:0] = child.warnings()

    def _start(self) -> None:
        try:
            with terminal.spinner("Starting the server and loading the model"):
                self._child.wait_until_ready()
        finally:
            self._note_start(self._child.facts())
        seconds = self._steps["load"]["ready_seconds"] = time.monotonic() - self._child.started_at
        if seconds > limits.START_SECONDS:
            self._warnings.append(
                f"The start took {duration(seconds)}, and SageMaker waits "
                f"{limits.START_SECONDS} s. Raise ContainerStartupHealthCheckTimeoutInSeconds."
            )
        elif seconds > limits.SERVERLESS_START_SECONDS:
            self._warnings.append(
                f"The start took {duration(seconds)}, and a serverless endpoint waits "
                f"{limits.SERVERLESS_START_SECONDS} s. Use a real-time one, or load less."
            )
        self._judge_imports(self._child.facts())

    def _note_start(self, facts: dict[str, dict[str, Any]]) -> None:
        if "config" not in facts:
            return
        layout, config = facts["layout"], facts["config"]
        root, script = Path(layout["root"]), layout["script"] or {}
        files = file_states(root if root.is_dir() else self._source.folder)
        self._steps["layout"] = {
            "script": _within(script.get("file"), root) or script.get("module"),
            "handler": layout["native_handler"],
            "config_file": _within(layout["config_file"], root),
            "files": len(files),
            "bytes": sum(size for size, _ in files.values()),
            "notes": [self._source.with_user_paths(note) for note in layout["notes"]],
        }
        if installed := facts.get("requirements"):
            self._steps["requirements"] = {
                "file": _within(layout["requirements"], root),
                "installed": installed["python"] is not None,
                "seconds": installed["at"] - config["at"],
            }
        if loaded := facts.get("load"):
            self._steps["load"] = {
                "seconds": loaded["at"] - facts["requirements"]["at"],
                "hooks": loaded["hooks"],
                "workers": config["min_workers"],
                "max_workers": config["max_workers"],
                "threads": config["threads"],
                "batch_size": config["batch_size"],
                "batch_mode": loaded["mode"],
                "is_shared": loaded["is_shared"],
                "obstacle": loaded["unsafe_reason"]
                and self._source.with_user_paths(loaded["unsafe_reason"]),
            }

    def _judge_imports(self, facts: dict[str, dict[str, Any]]) -> None:
        layout, python = facts["layout"], facts["requirements"]["python"]
        root, requirements = Path(layout["root"]), layout["requirements"]
        handler = (layout["native_handler"] or "").partition(":")[0].removesuffix(".py")
        usual = "the archive's requirements file" if handler else "code/requirements.txt"
        for file, module, package in dependencies.undeclared(
            Path((layout["script"] or {}).get("file") or root / f"{handler}.py"),
            [Path(folder) for folder in layout["import_paths"]],
            Path(requirements) if requirements else None,
            Path(python) if python else None,
            self._in_image,
        ):
            self._warnings.append(
                f"{_within(str(file), root)} imports {module}, which neither sageserve nor the "
                f"model's requirements install. Add {package or 'its package'} to "
                f"{_within(requirements, root) or usual}, or say --in-image {package or module}."
            )

    def _ping(self) -> None:
        reply = self._child.request("GET", "/ping")
        if not reply.ok:
            raise SageserveError(f"/ping answered {reply.status}: {reply.message}")
        self._steps["ping"] = {"status": reply.status, "seconds": reply.seconds}
        if reply.seconds > limits.PING_SECONDS:
            self._warnings.append(
                f"/ping took {duration(reply.seconds)}, and SageMaker waits "
                f"{limits.PING_SECONDS} s. Use fewer workers or threads."
            )

    def _request(self, sample: Sample) -> None:
        self._judge_size("request", len(sample.body))
        child = self._child
        with terminal.spinner("Sending the sample request"):
            first = send(child, sample)
            is_steady = True

            def times_of(replies: Iterator[Response]) -> Iterator[float]:
                nonlocal is_steady
                for again in replies:
                    is_steady = is_steady and are_alike(first, again)
                    yield again.seconds

            cold = [first.seconds, *times_of(warm_up(child, sample))]
            before = hook_totals(child)
            warm = list(times_of(repeat(child, sample)))
            spent = {
                hook: total - before.get(hook, 0) for hook, total in hook_totals(child).items()
            }
        self._steps["request"] = {
            "content_type": sample.headers["Content-Type"],
            "bytes": len(sample.body),
            "status": first.status,
            "first_seconds": first.seconds,
            "median_seconds": statistics.median(warm),
            "mean_seconds": statistics.mean(warm),
            "hook_seconds": {hook: spent[hook] / len(warm) for hook in spent if spent[hook]},
            "reply_content_type": first.content_type,
            "reply_bytes": len(first.body),
            "reply": first.text,
        }
        self._judge_size("reply", len(first.body))
        if is_steady:
            self.steady_reply = first
        else:
            self._warnings.append(UNSTEADY)
        if self._is_batch_job and (mismatch := lines_mismatch(sample, first)):
            self._warnings.append(mismatch)
        if (slowest := max(cold + warm)) > limits.INVOCATION_SECONDS:
            self._warnings.append(
                f"The request took {duration(slowest)}, and SageMaker waits "
                f"{limits.INVOCATION_SECONDS} s. Send less at a time, stream, {_ASYNCHRONOUS}."
            )

    def _judge_size(self, what: str, count: int) -> None:
        for limit, whose in (
            (limits.PAYLOAD_BYTES, "a real-time endpoint takes"),
            (limits.API_PAYLOAD_BYTES, "SageMaker's InvokeEndpoint API documents"),
            (limits.SERVERLESS_PAYLOAD_BYTES, "a serverless endpoint takes"),
        ):
            if count > limit:
                self._warnings.append(
                    f"The {what} is {size(count)}, over the limit of {limit // 2**20} MiB that "
                    f"{whose}. Make it smaller, {_ASYNCHRONOUS}."
                )
                return

    def _measure_memory(self) -> None:
        values = self._child.metrics()
        self._steps["load"]["memory_bytes"] = int(values["sageserve_memory_bytes"])
        self._steps["load"]["worker_memory_bytes"] = int(values["sageserve_model_memory_bytes"])

    def _stop(self) -> None:
        began = time.monotonic()
        self._child.ask_to_stop()
        if code := self._child.wait():
            raise SageserveError(f"On SIGTERM the server {processes.describe_exit(code)}.")
        self._steps["stop"] = {"exit_code": code, "seconds": time.monotonic() - began}


def _judge_files(report: Report, source: ModelFolder, before: dict[Path, tuple[int, int]]) -> None:
    """Two things that work on a laptop and not on SageMaker."""
    folder = source.folder
    if written := [
        path for path, state in file_states(folder).items() if before.get(path) != state
    ]:
        report.warnings.append(
            f"The model wrote {name_some(written, folder)} in its own folder, which is read-only "
            "on SageMaker. Write to the temp folder instead."
        )
    is_tarball = source.origin.is_file()
    if is_tarball and (links := [path for path in walk(folder) if path.is_symlink()]):
        report.warnings.append(
            f"SageMaker's archives must hold no symbolic links, and this one has "
            f"{name_some(links, folder)}. `sageserve package` replaces them with their files."
        )


def _within(path: str | None, root: Path) -> str | None:
    return path.removeprefix(f"{root}{os.sep}") if path else None


UNSTEADY = (
    "The same request got different answers. Unless that is meant, call eval() on the model in "
    "model_fn, or before you trace or export it: dropout is on in training mode."
)

_NUMBER = re.compile(rb"(-?\d+\.?\d*(?:[eE][-+]?\d+)?)")
_BY_LINE = re.compile(r"csv|tab-separated|jsonl|ndjson", re.IGNORECASE)


def are_alike(one: Response, other: Response) -> bool:
    """Beyond rounding, which changes as TorchScript optimises a model over its first calls."""
    if one.body == other.body:
        return True
    import numpy as np

    def parts(body: bytes) -> tuple[Any, Any]:
        if body.startswith(b"\x93NUMPY"):
            array = np.load(io.BytesIO(body), allow_pickle=False)
            return array.shape, array
        pieces = _NUMBER.split(body)
        return pieces[::2], np.array(list(map(float, pieces[1::2])))

    try:
        (frame, numbers), (other_frame, others) = parts(one.body), parts(other.body)
        return frame == other_frame and np.allclose(numbers, others, 1e-4, 1e-5, equal_nan=True)
    except (TypeError, ValueError):
        return False


def lines_mismatch(sample: Sample, reply: Response) -> str | None:
    """A warning, if a batch transform job could not pair this reply's lines with the records."""
    records, lines = (len(body.rstrip(b"\r\n").splitlines()) for body in (sample.body, reply.body))
    if records == lines or not _BY_LINE.search(sample.headers["Content-Type"]):
        return None
    return (
        f"The request has {counted(records, 'record')} and the reply {counted(lines, 'line')}, so "
        "a batch transform job cannot join them. Accept CSV or JSON Lines, and answer one line "
        "for each record."
    )


_WARM_UP_CALLS = 2  # A worker's first call is often slow, and TorchScript compiles in its second.
_DISPATCH_SECONDS = 0.05  # Time for a request to reach its worker, apart from the batch delay.
_MAX_REPEATS = 20
_REPEAT_SECONDS = 2


def send(child: Child, sample: Sample) -> Response:
    """Raises unless the request succeeds."""
    reply = child.invoke(sample)
    reply.require_success()
    return reply


def warm_up(child: Child, sample: Sample) -> Iterator[Response]:
    """After the first request, make the slow early calls of every worker that a repeat may reach.

    TorchServe takes its workers in turn, so each round has a request for each. A slow request is
    not waited for, so that the workers warm up side by side. It only gets a head start, which
    keeps the next one out of its batch.
    """
    config = child.facts()["config"]
    workers = config["min_workers"]
    delay_ms = (config["max_batch_delay"] or 0) if config["batch_size"] > 1 else 0
    rounds = _WARM_UP_CALLS if workers > 1 else _WARM_UP_CALLS - 1
    # Unlike an executor's, these threads do not hold up the exit after Ctrl-C.
    with ThreadPool(workers) as pool:
        for _ in range(rounds):
            pending: list[AsyncResult[Response]] = []
            for _ in range(workers):
                pending.append(pool.apply_async(send, (child, sample)))
                pending[-1].wait(delay_ms / 1000 + _DISPATCH_SECONDS)
            yield from (request.get() for request in pending)


def repeat(child: Child, sample: Sample) -> Iterator[Response]:
    """Send it at least once, one request at a time, and go on for as long as that is quick."""
    deadline = time.monotonic() + _REPEAT_SECONDS
    for _ in range(_MAX_REPEATS):
        yield send(child, sample)
        if time.monotonic() > deadline:
            return


def is_worth_trying(config: Mapping[str, Any], is_stock_worker: bool) -> bool:
    """Whether it is off only because the user's own code loads or runs the model."""
    is_open = config["sources"]["share_model"] == "default" and not config["share_model"]
    return is_open and config["max_workers"] > 1 and not config["gpu_ids"] and not is_stock_worker


def try_sharing(
    source: ModelFolder,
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
                return {"obstacle": source.with_user_paths(unsafe_reason)}
            for reply in _replies(child, sample) if sample else ():
                if usual and not are_alike(usual, reply):
                    return {"obstacle": "the sample request then gets another answer"}
            shared = int(child.metrics()["sageserve_model_memory_bytes"])
    except SageserveError as error:
        return {"obstacle": f"the trial failed: {str(error).rstrip('.')}"}
    unshared = load["worker_memory_bytes"] * workers // load["workers"]
    return {"workers": workers, "saved_bytes": unshared - shared}


def _replies(child: Child, sample: Sample) -> Iterator[Response]:
    """The same requests as in the run without sharing, so that the memory figures compare."""
    yield send(child, sample)
    yield from warm_up(child, sample)
    yield from repeat(child, sample)


def hook_totals(child: Child) -> dict[str, float]:
    """The seconds that the server has spent in each hook so far."""
    samples = (s for s in child.samples() if s.name == "sageserve_hook_seconds_sum")
    return {sample.labels["hook"]: sample.value for sample in samples}


def write_profile(
    source: ModelFolder, environ: Mapping[str, str], sample: Sample, file: Path
) -> None:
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
            send(child, sample)
            for _ in repeat(child, sample):
                pass
            child.invoke(sample)  # Its reply shows that those before it are saved.
        try:
            shutil.copyfile(temp / "profile", file)
        except OSError as error:
            raise SageserveError(f"Cannot write {file}: {error.strerror}.") from None
