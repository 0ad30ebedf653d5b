"""One run of `optimize`: serve the original, build the candidates, and try each beside it."""

import math
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from sageserve.cli.child import Child, Echo
from sageserve.cli.compare.cases import Case
from sageserve.cli.compare.differences import status_of
from sageserve.cli.data_files import InputError
from sageserve.cli.load_generator import busy_share
from sageserve.cli.optimize.builds import OUT_OF_TIME, BuilderProcess
from sageserve.cli.optimize.folders import Folders
from sageserve.cli.optimize.job import BuildJob, Candidate
from sageserve.cli.optimize.report import Report
from sageserve.cli.optimize.trials import Criteria, Original, Result, calibration_half
from sageserve.cli.terminal import counted, printable
from sageserve.errors import ModelError, SageserveError
from sageserve.models.optimized import ArtifactRecord, describe_shapes

MIN_INT8_RECORDS = 32

_ANSWERS_SHARE = 0.02  # Of the budget, one pass over the records may take this share.
_BUILDS_SHARE = 0.6  # Of the time that is then left, the builds may take this share.
_MAX_BUILD_RECORDS = 48
_BUSY_SHARE = 0.25  # Above this share of the machine in other use, the speeds get a warning.
_TRIAL_BATCHING = {"SAGEMAKER_TS_BATCH_SIZE": "8", "SAGEMAKER_TS_MAX_BATCH_DELAY": "20"}


@dataclass(frozen=True)
class Search:
    """The model, the records and the limits, which all candidates share."""

    folders: Folders
    environ: Mapping[str, str]
    cases: list[Case]
    candidates: list[Candidate]
    criteria: Criteria
    deadline: float
    echo: Echo
    announce: Callable[[str], None]

    def run(self, work: Path, output: Path) -> Report:
        """Try every candidate, and write the best to `output` if one is clearly faster."""
        busy = busy_share()
        source = self.folders.stage("original")
        self.announce("Starting the original")
        with Child(source, self.environ, self.echo) as child:
            original = self._start(child)
            answered = original.answered
            seen = calibration_half(answered) if self._needs_int8 else answered
            seen = seen[:: math.ceil(len(seen) / _MAX_BUILD_RECORDS)]
            samples = [case.sample for case in seen]
            model = self.folders.stage("builder").folder
            job = BuildJob(model, samples, self.candidates, self.criteria.tolerance, work)
            python, now = child.facts()["requirements"]["python"], time.monotonic()
            deadline = now + _BUILDS_SHARE * (self.deadline - now)
            BuilderProcess(python, self.environ, deadline, self.echo, self.announce).build(job)
            results = [self._try(original, job, each) for each in self.candidates]
            warnings = list(_warnings(original, busy))
            report = Report([original.result(), *results], len(answered), warnings)
        if (best := report.best) and best.candidate:
            self.announce(f"Writing {output}")
            self.folders.write(job.artifact(best.candidate), output)
        return report

    @property
    def _needs_int8(self) -> bool:
        return Candidate.INT8 in self.candidates

    def _start(self, child: Child) -> Original:
        """Wait for the original, and get its replies."""
        needed = MIN_INT8_RECORDS if self._needs_int8 else 1
        try:
            child.wait_until_ready(self.deadline)
            if child.facts()["load"]["generates_text"]:
                raise ModelError(
                    "The model generates text, and `optimize` is for one that answers in a single "
                    "pass, such as an encoder. To choose its settings, use `sageserve tune`."
                )
            original = Original(child, self.criteria, self.deadline, self.announce)
            seconds = _ANSWERS_SHARE * (self.deadline - child.started_at)
            original.collect_replies(self.cases, needed, seconds)
        except TimeoutError:
            raise SageserveError(
                "The time has run out before the original had answered the records. Raise --budget."
            ) from None
        require_records(len(original.answered), needed)
        return original

    def _try(self, original: Original, job: BuildJob, candidate: Candidate) -> Result:
        """Serve a candidate beside the original. Any failure becomes its row's problem."""
        if job.failure(candidate).exists():
            reason = job.failure(candidate).read_text()
            return Result(candidate, reason if reason == OUT_OF_TIME else f"not built: {reason}")
        self.announce(f"Starting {candidate.value}")
        source = self.folders.stage(f"{candidate.name}.served", job.artifact(candidate))
        try:
            with Child(source, self.environ, self.echo) as child:
                child.wait_until_ready(self.deadline)
                result = original.try_candidate(candidate, child)
            if not (candidate.is_exact or result.problem) and original.has_unused_batch_hook:
                # The script may pad its batches, and rounding magnifies what little that changes.
                with Child(source, {**self.environ, **_TRIAL_BATCHING}, self.echo) as child:
                    child.wait_until_ready(self.deadline)
                    result = replace(result, problem=original.compare(candidate, child)[1])
            record = ArtifactRecord.read(job.artifact(candidate))
            return replace(result, shapes=describe_shapes(record.signature))
        except TimeoutError:
            return Result(candidate, OUT_OF_TIME)
        except (SageserveError, ConnectionError) as error:
            return Result(candidate, f"fails when served: {str(error).rstrip('.')}")


def require_records(count: int, needed: int) -> None:
    if count < needed:
        raise InputError(
            f"--int8 needs at least {needed} different records that the model answers, to "
            f"calibrate on some and to measure the drift on others, and there are {count}. A "
            "record is a file, a line of JSON Lines or a captured request."
        )


def _warnings(original: Original, busy: float) -> Iterator[str]:
    if refused := original.refused:
        case, reply = refused[0]
        yield printable(
            f"The original refuses {counted(len(refused), 'record')}, which each candidate must "
            f"then do too. The first is {case.source}, with {status_of(reply)}"
        )
    if busy > _BUSY_SHARE:
        yield f"The machine was {busy:.0%} busy before the run, so the speeds may be off."
