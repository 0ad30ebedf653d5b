"""Take a model through what SageMaker would do with it, and record what happens."""

import os
import re
import shutil
import statistics
import time
from collections.abc import Iterator, Mapping
from itertools import chain
from multiprocessing.pool import AsyncResult, ThreadPool
from pathlib import Path
from typing import Any, NamedTuple

from sageserve.cli import limits, terminal
from sageserve.cli.check import dependencies
from sageserve.cli.check.rounding import differ_only_by_rounding
from sageserve.cli.child import Child, Echo
from sageserve.cli.model_folder import FileStates, ModelFolder, file_states, open_model, temp_folder
from sageserve.cli.sample import Response, Sample
from sageserve.cli.terminal import counted
from sageserve.config.settings import Settings
from sageserve.errors import SageserveError
from sageserve.logs import events
from sageserve.models.files import name_some, walk
from sageserve.system import processes

STEPS = ("layout", "requirements", "load", "ping", "request", "stop")

Facts = dict[str, Any]

_WARM_UP_CALLS = 2  # A worker's first call is often slow, and TorchScript compiles in its second.
_DISPATCH_SECONDS = 0.05  # Time for a request to reach its worker, apart from the batch delay.
_MAX_REPEATS = 20
_REPEAT_SECONDS = 2
_LINE_FORMATS = re.compile(r"csv|tab-separated|jsonl|ndjson", re.IGNORECASE)


class _Repeat(NamedTuple):
    """What is kept of a later reply to the sample, since its body may be large."""

    seconds: float
    is_same: bool

    @classmethod
    def of(cls, first: Response, reply: Response) -> "_Repeat":
        return cls(reply.seconds, differ_only_by_rounding(first, reply))


class Rehearsal:
    """One run of `check`, and its findings."""

    def __init__(
        self, environ: Mapping[str, str], settings: Settings, sample: Sample | None
    ) -> None:
        self.steps: dict[str, Facts] = {}  # The facts of each step that has passed.
        self.warnings: list[str] = []
        self.error: SageserveError | None = None
        self._environ = environ
        self._settings = settings
        self._sample = sample
        self._steady_reply: Response | None = None  # The sample's reply, if it never varied.

    @property
    def failed_step(self) -> str:
        # Without Java, for example, the server fails before it looks at the model.
        if not self.steps and self.error and self.error.exit_code == SageserveError.exit_code:
            return "start"
        planned = [step for step in STEPS if self._sample or step != "request"]
        return next((step for step in planned if step not in self.steps), "stop")

    def run(self, model: Path, in_image: list[str], profile: Path | None, echo: Echo) -> None:
        """Take the model through the steps. The first failure ends them, and is kept in `error`."""
        try:
            with open_model(model) as source:
                before = file_states(source.folder)
                with Child(source, self._environ, echo) as child:
                    self._run_steps(source, child, in_image)
                    config = child.facts()["config"]
                self._check_files(source, before)
                if profile and self._sample:
                    self._write_profile(source, self._sample, profile)
                if not self._settings.stock_worker and _could_share_weights(config):
                    self.steps["load"]["if_shared"] = self._try_sharing(source)
        except SageserveError as error:
            self.error = error

    def _run_steps(self, source: ModelFolder, child: Child, in_image: list[str]) -> None:
        try:
            self._start(source, child)
            self._check_imports(child.facts(), in_image)
            self._ping(child)
            if self._sample:
                self._request(child, self._sample)
            self.steps["load"] |= child.memory()
            self._stop(child)
        except SageserveError as error:
            raise child.stop_and_explain(error) from None
        finally:
            self.warnings = child.warnings() + self.warnings

    def _start(self, source: ModelFolder, child: Child) -> None:
        try:
            with terminal.spinner("Starting the server and loading the model"):
                child.wait_until_ready()
        finally:
            self._record_start(source, child.facts())
        seconds = self.steps["load"]["ready_seconds"] = time.monotonic() - child.started_at
        self.warnings += limits.time_warning("The start", seconds)

    def _record_start(self, source: ModelFolder, facts: dict[str, Facts]) -> None:
        """Record the start-up steps that the server has reported, even if a later one failed."""
        if "config" not in facts:
            return
        layout, config = facts["layout"], facts["config"]
        root, script = Path(layout["root"]), layout["script"] or {}
        files = file_states(root if root.is_dir() else source.folder)
        self.steps["layout"] = {
            "script": _within(script.get("file"), root) or script.get("module"),
            "handler": layout["native_handler"],
            "config_file": _within(layout["config_file"], root),
            "files": len(files),
            "bytes": sum(size for size, _ in files.values()),
            "notes": [source.with_user_paths(note) for note in layout["notes"]],
        }
        if installed := facts.get("requirements"):
            self.steps["requirements"] = {
                "file": _within(layout["requirements"], root),
                "installed": installed["python"] is not None,
                "seconds": installed["at"] - config["at"],
            }
        if loaded := facts.get("load"):
            self.steps["load"] = {
                "seconds": loaded["at"] - facts["requirements"]["at"],
                "hooks": loaded["hooks"],
                "workers": config["min_workers"],
                "max_workers": config["max_workers"],
                "threads": config["threads"],
                "batch_size": config["batch_size"],
                "batch_tokens": loaded["batch_tokens"],
                "batch_mode": loaded["mode"],
                "is_shared": loaded["is_shared"],
                "obstacle": source.with_user_paths(loaded["unsafe_reason"] or "") or None,
            }

    def _check_imports(self, facts: dict[str, Facts], in_image: list[str]) -> None:
        layout, python = facts["layout"], facts["requirements"]["python"]
        root, requirements = Path(layout["root"]), layout["requirements"]
        handler = (layout["native_handler"] or "").partition(":")[0].removesuffix(".py")
        default_file = "the archive's requirements file" if handler else "code/requirements.txt"
        for file, module, package in dependencies.undeclared(
            Path((layout["script"] or {}).get("file") or root / f"{handler}.py"),
            [Path(folder) for folder in layout["import_paths"]],
            Path(requirements) if requirements else None,
            Path(python) if python else None,
            in_image,
        ):
            self.warnings.append(
                f"{_within(str(file), root)} imports {module}, which neither sageserve nor the "
                f"model's requirements install. Add {package or 'its package'} to "
                f"{_within(requirements, root) or default_file}, or say "
                f"--in-image {package or module}."
            )

    def _ping(self, child: Child) -> None:
        reply = child.request("GET", "/ping")
        if not reply.ok:
            raise SageserveError(f"/ping answered {reply.status}: {reply.message}")
        self.steps["ping"] = {"status": reply.status, "seconds": reply.seconds}
        self.warnings += limits.time_warning("/ping", reply.seconds)

    def _request(self, child: Child, sample: Sample) -> None:
        """Send the sample many times, to time it and to see whether its reply varies."""
        self.warnings += limits.size_warning("request", len(sample.body))
        with terminal.spinner("Sending the sample request"):
            first = _send(child, sample)
            cold = [_Repeat.of(first, reply) for reply in _warm_up(child, sample)]
            before = _hook_seconds(child)
            warm = [_Repeat.of(first, reply) for reply in _repeat(child, sample)]
            after = _hook_seconds(child)
        spent = {hook: after[hook] - before.get(hook, 0) for hook in after}
        self.steps["request"] = {
            "content_type": sample.headers["Content-Type"],
            "bytes": len(sample.body),
            "status": first.status,
            "first_seconds": first.seconds,
            "median_seconds": statistics.median(each.seconds for each in warm),
            "mean_seconds": statistics.mean(each.seconds for each in warm),
            "hook_seconds": {hook: spent[hook] / len(warm) for hook in spent if spent[hook]},
            "reply_content_type": first.content_type,
            "reply_bytes": len(first.body),
            "reply": first.text,
        }
        self.warnings += limits.size_warning("reply", len(first.body))
        if all(each.is_same for each in (*cold, *warm)):
            self._steady_reply = first
        else:
            self.warnings.append(
                "The same request got different answers. Unless that is meant, call eval() on the "
                "model in model_fn, or before you trace or export it: dropout is on in training "
                "mode."
            )
        if self._settings.batch_transform:
            self._check_line_counts(sample, first)
        slowest = max(first.seconds, *(each.seconds for each in (*cold, *warm)))
        self.warnings += limits.time_warning("The request", slowest)

    def _check_line_counts(self, sample: Sample, reply: Response) -> None:
        records, lines = (len(each.body.rstrip(b"\r\n").splitlines()) for each in (sample, reply))
        if records != lines and _LINE_FORMATS.search(sample.headers["Content-Type"]):
            self.warnings.append(
                f"The request has {counted(records, 'record')} and the reply "
                f"{counted(lines, 'line')}, so a batch transform job cannot join them. Accept CSV "
                "or JSON Lines, and answer one line for each record."
            )

    def _stop(self, child: Child) -> None:
        began = time.monotonic()
        child.ask_to_stop()
        if code := child.wait():
            raise SageserveError(f"On SIGTERM the server {processes.describe_exit(code)}.")
        self.steps["stop"] = {"exit_code": code, "seconds": time.monotonic() - began}

    def _check_files(self, source: ModelFolder, before: FileStates) -> None:
        """Warn of written files and of symbolic links, which work here and not on SageMaker."""
        folder, after = source.folder, file_states(source.folder)
        if written := [path for path in after if before.get(path) != after[path]]:
            self.warnings.append(
                f"The model wrote {name_some(written, folder)} in its own folder, which is "
                "read-only on SageMaker. Write to the temp folder instead."
            )
        is_tarball = source.origin.is_file()
        if is_tarball and (links := [path for path in walk(folder) if path.is_symlink()]):
            self.warnings.append(
                f"SageMaker's archives must hold no symbolic links, and this one has "
                f"{name_some(links, folder)}. `sageserve package` replaces them with their files."
            )

    def _write_profile(self, source: ModelFolder, sample: Sample, file: Path) -> None:
        """Profile the sample on a server of its own, since profiling would spoil the timings."""
        with temp_folder() as temp, terminal.spinner("Profiling the sample request"):
            overrides = {
                events.PROFILE_VARIABLE: str(temp / "profile"),
                "SAGEMAKER_TS_MIN_WORKERS": "1",
                "SAGEMAKER_TS_MAX_WORKERS": "1",
                "SAGESERVE_WORKER_CONCURRENCY": "1",
            }
            with Child(source, {**self._environ, **overrides}) as child:
                child.wait_until_ready()
                _send(child, sample)
                for _ in _repeat(child, sample):
                    pass
                child.invoke(sample)  # Once this is answered, the earlier requests are saved.
            try:
                shutil.copyfile(temp / "profile", file)
            except OSError as error:
                raise SageserveError(f"Cannot write {file}: {error.strerror}.") from None
        self.steps["request"]["profile"] = str(file)

    def _try_sharing(self, source: ModelFolder) -> Facts:
        """Start the server again with shared weights. Return the memory saved, or why it fails."""
        load, expected = self.steps["load"], self._steady_reply
        workers = max(load["workers"], 2)  # A model that starts with one worker may get more.
        overrides = {"SAGESERVE_SHARE_MODEL": "true"}
        if workers > load["workers"]:
            overrides["SAGEMAKER_TS_MIN_WORKERS"] = str(workers)
            overrides["SAGEMAKER_TS_MAX_WORKERS"] = str(load["max_workers"])
        try:
            with (
                terminal.spinner("Trying one copy of the weights for all workers"),
                Child(source, {**self._environ, **overrides}) as child,
            ):
                child.wait_until_ready()
                if unsafe_reason := child.facts()["load"]["unsafe_reason"]:
                    return {"obstacle": source.with_user_paths(unsafe_reason)}
                if sample := self._sample:  # The first run's requests, so that memory compares.
                    first = _send(child, sample)
                    for reply in chain([first], _warm_up(child, sample), _repeat(child, sample)):
                        if expected and not differ_only_by_rounding(expected, reply):
                            return {"obstacle": "the sample request then gets another answer"}
                shared = child.memory()["worker_memory_bytes"]
        except SageserveError as error:
            return {"obstacle": f"the trial failed: {str(error).rstrip('.')}"}
        unshared = load["worker_memory_bytes"] * workers // load["workers"]
        return {"workers": workers, "saved_bytes": unshared - shared}


def _could_share_weights(config: Facts) -> bool:
    """Whether sharing is off only because the user's own code loads or runs the model."""
    is_off_by_default = config["sources"]["share_model"] == "default" and not config["share_model"]
    return is_off_by_default and config["max_workers"] > 1 and not config["gpu_ids"]


def _send(child: Child, sample: Sample) -> Response:
    reply = child.invoke(sample)
    reply.require_success()
    return reply


def _warm_up(child: Child, sample: Sample) -> Iterator[Response]:
    """After the first request, make the slow early calls of every worker that a repeat may reach.

    TorchServe takes its workers in turn, so each round has a request for each. A slow request is
    not waited for, so that the workers warm up side by side. It only gets a head start, which
    keeps the next request out of its batch.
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
                pending.append(pool.apply_async(_send, (child, sample)))
                pending[-1].wait(delay_ms / 1000 + _DISPATCH_SECONDS)
            yield from (request.get() for request in pending)


def _repeat(child: Child, sample: Sample) -> Iterator[Response]:
    """Send the sample at least once, and again and again for as long as that is quick."""
    deadline = time.monotonic() + _REPEAT_SECONDS
    for _ in range(_MAX_REPEATS):
        yield _send(child, sample)
        if time.monotonic() > deadline:
            return


def _hook_seconds(child: Child) -> dict[str, float]:
    """Return the time that the server has spent in each hook so far."""
    totals = [each for each in child.metrics() if each.name == "sageserve_hook_seconds_sum"]
    return {total.labels["hook"]: total.value for total in totals}


def _within(path: str | None, root: Path) -> str | None:
    """Make a path relative to the model's root, if it lies below it."""
    return path.removeprefix(f"{root}{os.sep}") if path else None
