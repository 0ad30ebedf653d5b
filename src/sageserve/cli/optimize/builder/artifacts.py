"""Make each candidate of a recorded model: export it, check it and write its record."""

import contextlib
import dataclasses
import functools
import importlib.metadata
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from sageserve.backends.runtimes.artifact import Artifact, Host, load_artifact
from sageserve.backends.runtimes.calls import CallSignature, Tensors, Unsupported, shapes_of
from sageserve.backends.runtimes.probe import Probe, error_of, summary
from sageserve.backends.runtimes.state import ModuleState
from sageserve.cli.optimize.builder import exporters
from sageserve.cli.optimize.builder.recorder import Recorder
from sageserve.cli.optimize.builder.target import DynamicAxis, ExportTarget, resized
from sageserve.cli.optimize.builder.verifier import Verifier
from sageserve.cli.optimize.job import BuildJob, Candidate
from sageserve.models import optimized
from sageserve.models.files import by_name, digest_of
from sageserve.models.formats import SUFFIXES, FileFormat, identify
from sageserve.models.optimized import COMPILED_FILE, ONNX_FILE, ArtifactRecord, describe_shapes

Exporter = Callable[[ExportTarget, Tensors, list[DynamicAxis], Path], CallSignature]

_LIBRARIES = (
    "sageserve", "torch", "transformers", "onnx", "onnxscript", "onnxruntime", "onnxruntime-gpu",
)  # fmt: skip
_HOST_MARGIN = 10  # Another processor may round so many times worse than the tolerance.
_QUANTIZED_MARGIN = 0.05  # Another processor may round a quantized value the other way.


class ArtifactBuilder:
    """Builds the candidates of one model."""

    def __init__(self, job: BuildJob, recorder: Recorder) -> None:
        self._job = job
        self._recorder = recorder
        self._target = ExportTarget(recorder.module, recorder.calls)
        self._verifier = Verifier(self._target, job.tolerance)

    def build(self, candidate: Candidate, folder: Path) -> None:
        """Fill a folder with a candidate and its record, or raise with the reason."""
        torch.manual_seed(0)
        file = folder / (COMPILED_FILE if candidate is Candidate.COMPILED else ONNX_FILE)
        if candidate.is_exact:
            export = exporters.to_onnx if candidate is Candidate.ONNX else exporters.to_compiled
            artifact, signature = self._export(export, file)
        else:
            artifact, signature = self._quantize(candidate, file)
        state = ModuleState(self._target.module, self._recorder.attributes)
        own_files = optimized.in_model_folder(folder).items()
        digests = {name: digest_of(path) for name, path in own_files if path.is_file()}
        ArtifactRecord(
            name=candidate.value,
            file=file.name,
            is_exact=candidate.is_exact,
            keeps_rows_apart=self._keeps_rows_apart,
            files=self._code_digests | digests,
            module=state.digests(),
            attributes=sorted(self._recorder.attributes),
            training=self._recorder.training,
            libraries=dict(_versions()),
            host=dataclasses.asdict(Host.of(self._target.device)),
            signature=dataclasses.asdict(signature),
            probe=dataclasses.asdict(self._probe(artifact, signature, candidate.is_exact)),
        ).write(folder)

    @functools.cached_property
    def _keeps_rows_apart(self) -> bool:
        return self._verifier.keeps_rows_apart()

    @functools.cached_property
    def _code_digests(self) -> dict[str, str]:
        """The digests of the scripts and saved programs, without what `package` adds to a .mar."""
        return {
            name: digest_of(path)
            for name, path in by_name(self._job.model).items()
            if not name.startswith("_sageserve") and _is_code(path)
        }

    def _export(self, export: Exporter, file: Path) -> tuple[Artifact, CallSignature]:
        """Export for the widest range of shapes in which most of the samples lie."""
        target = self._target
        for example, axes in self._examples():
            shutil.rmtree(file.parent)
            file.parent.mkdir()
            with self._recorder.noting_attributes():
                target.flat(*example)
            signature = export(target, example, axes, file)
            artifact = load_artifact(file, target.device)
            signature = self._verifier.verified_signature(artifact, signature, example)
            if 2 * len(_accepted_calls(target, signature)) > len(target.calls):
                return artifact, signature
        shapes = describe_shapes(dataclasses.asdict(signature))
        raise Unsupported(f"its export takes only {shapes}, and most of the records differ")

    def _examples(self) -> Iterator[tuple[Tensors, list[DynamicAxis]]]:
        """Yield calls to export, with their dynamic axes. torch takes a size of 1 to be fixed."""
        target = self._target
        sample: Tensors = target.calls[len(target.calls) // 2]
        example = sample
        for axis in target.axes:
            larger = resized(example, {axis: 2})
            if axis.size_in(example) == 1 and target.answer(larger) is not None:
                example = larger
        examples = [sample] if example is sample else [example, sample]
        for each in examples:
            yield each, [axis for axis in target.axes if axis.size_in(each) > 1]

    def _quantize(self, candidate: Candidate, file: Path) -> tuple[Artifact, CallSignature]:
        """Quantize the ONNX candidate, which has passed its checks."""
        target, source = self._target, self._job.artifact(Candidate.ONNX)
        if not source.exists():
            raise Unsupported(f"it is made from {Candidate.ONNX.value}")
        if target.device.type != "cpu":
            raise Unsupported("it is for a CPU, and the model is on a GPU")
        # The quantizers import packages that only the extra onnx installs.
        from sageserve.cli.optimize.builder import quantizers

        signature = CallSignature(**ArtifactRecord.read(source).signature)
        if candidate is Candidate.INT8:
            quantizers.quantize_by_row(source / ONNX_FILE, file)
        else:
            quantizers.quantize_calibrated(
                source / ONNX_FILE, file, _accepted_calls(target, signature)
            )
            # A float beyond the calibration's range would be clipped, so the original gets it.
            bounds = zip(target.calls[0], target.ranges, signature.bounds, strict=True)
            calibrated = [seen if t.is_floating_point() else given for t, seen, given in bounds]
            signature = dataclasses.replace(signature, bounds=calibrated)
        artifact = load_artifact(file, target.device)
        if self._keeps_rows_apart:
            self._verifier.require_own_rows(artifact, signature)
        return artifact, signature

    def _probe(self, artifact: Artifact, signature: CallSignature, is_exact: bool) -> Probe:
        """Make up the call by which each load checks the artifact against the original."""
        target, call = self._target, _accepted_calls(self._target, signature)[0]
        tolerance = _HOST_MARGIN * self._job.tolerance
        dtypes = [str(each.dtype).removeprefix("torch.") for each in call]
        shapes = [list(each.shape) for each in call]
        # Values from -1 to 1 suit any table of embeddings, and tell nothing of the samples.
        ranges = [
            [-1 if low < 0 else 0, 1]
            if each.is_floating_point()
            else [int(low >= 1), int(high >= 1)]
            for each, (low, high) in zip(call, target.ranges, strict=True)
        ]
        probe = Probe(dtypes, shapes, ranges, [], tolerance, tolerance)
        if (wanted := target.answer(tensors := probe.tensors(target.device))) is None:
            raise Unsupported("it refuses the made-up values by which each load would check it")
        if not is_exact:
            tolerance = 2 * error_of(artifact(tensors), wanted) + _QUANTIZED_MARGIN
        return dataclasses.replace(probe, outputs=summary(wanted), artifact_tolerance=tolerance)


def _accepted_calls(target: ExportTarget, signature: CallSignature) -> list[Tensors]:
    """List the samples' calls that an artifact would get, the smallest first."""
    fitting = (call for call in target.calls if signature.takes_shapes(shapes_of(call)))
    return list(filter(signature.takes_values, fitting))


def _is_code(path: Path) -> bool:
    if path.suffix.lower() in SUFFIXES and path.is_file():
        return identify(path) in (FileFormat.SCRIPT, FileFormat.EXPORTED)
    return path.suffix == ".py" and path.is_file()


def _versions() -> Iterator[tuple[str, str]]:
    for name in _LIBRARIES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            yield name, importlib.metadata.version(name)
