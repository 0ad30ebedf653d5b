"""The builder's process, from the model's load to the last candidate."""

import contextlib
import os
import pickle
import sys
import traceback
from pathlib import Path

import torch

from sageserve.backends.runtimes.calls import Unsupported
from sageserve.backends.runtimes.onnx_session import turn_off_telemetry
from sageserve.cli.optimize.builder.artifacts import ArtifactBuilder
from sageserve.cli.optimize.builder.recorder import Recorder
from sageserve.cli.optimize.job import BuildJob, Candidate
from sageserve.errors import text_of
from sageserve.testing.exchange import LocalExchange
from sageserve.testing.local_server import LocalServer

_MIN_TORCH_VERSION = "2.8"
_MAX_REASON_LENGTH = 200


def main() -> None:
    turn_off_telemetry()  # The quantizer imports ONNX Runtime by itself.
    run(pickle.loads(Path(sys.argv[1]).read_bytes()))


def run(job: BuildJob) -> None:
    """Give each candidate its artifact or its failure, or else the job its refusal."""
    with contextlib.ExitStack() as cleanup:
        try:
            server, recorder = _record(job, cleanup)
        except Exception as error:
            _write_reason(job.refusal, error)
            return
        with server.isolated(), torch.no_grad():
            builder = ArtifactBuilder(job, recorder)
            for candidate in job.candidates:
                _build(job, builder, candidate)


def _record(job: BuildJob, cleanup: contextlib.ExitStack) -> tuple[LocalServer, Recorder]:
    """Load the model, and send it the samples. The first comes twice, to show any state."""
    if torch.__version__ < _MIN_TORCH_VERSION:
        raise Unsupported(
            f"that needs torch {_MIN_TORCH_VERSION} or later, and this is {torch.__version__}"
        )
    recorders: list[Recorder] = []  # The backend offers its model during the load, or never.
    server = LocalServer(job.model, {}, cleanup, lambda model: recorders.append(Recorder(model)))
    if not recorders:
        raise Unsupported("a handler for TorchServe loads it. Give it a script with a model_fn")
    with recorders[0].recording():
        for sample in (*job.samples, job.samples[0]):
            server.run([LocalExchange(sample.body, sample.headers)])
    return server, recorders[0]


def _build(job: BuildJob, builder: ArtifactBuilder, candidate: Candidate) -> None:
    draft = job.work / f"{candidate.name}.draft"
    draft.mkdir()
    try:
        builder.build(candidate, draft)
    except Exception as error:
        _write_reason(job.failure(candidate), error)
    else:
        draft.rename(job.artifact(candidate))


def _write_reason(file: Path, error: BaseException) -> None:
    """Write why a step has failed. An exporter's error has the real cause at its very root."""
    reason = text_of(error)
    if not isinstance(error, Unsupported):
        traceback.print_exception(error)
        while error.__cause__:
            error = error.__cause__
        first_line = text_of(error).strip().partition("\n")[0].rstrip(".")
        reason = f"it fails with {type(error).__name__}: {first_line:.{_MAX_REASON_LENGTH}}"
    draft = file.with_suffix(".new")
    draft.write_text(reason, errors="replace")
    os.replace(draft, file)
