"""From a model's spec to the runner of its requests, for a worker and for `sageserve.testing`."""

import os
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import ts
import yaml
from ts.context import Context

from sageserve.backends import context, executor
from sageserve.backends.guards import pickles, tracebacks
from sageserve.backends.pipeline import Pipeline
from sageserve.backends.request import PREDICT, ErrorPolicy
from sageserve.backends.script import importer
from sageserve.backends.torchserve import NativeRunner
from sageserve.errors import ModelError, needs_direct_engine
from sageserve.protocol import frames, messages
from sageserve.protocol.spec import WorkerSpec
from sageserve.worker.metrics import Metrics

Code = str | ModuleType | None  # A handler's name, or the script if there is one.


class Loaded(NamedTuple):
    context: Any
    runner: executor.Runner
    pipeline: Pipeline | None  # Unless a handler takes its place.
    summary: dict[str, Any]  # For the pool.
    error_policy: ErrorPolicy

    def capabilities(self, supports_cancel: bool) -> messages.Capabilities:
        found = self.summary
        routes = [
            frames.INVOCATIONS,
            *([frames.WEBSOCKET] if "stream_fn" in found["hooks"] else []),
        ]
        return messages.Capabilities(
            found["mode"],
            found["fuses_batches"],
            supports_cancel,
            routes,
            found["steps"],
            found["hooks"],
            found.get("task"),
        )


def import_code(spec: WorkerSpec) -> Code:
    pickles.install()
    tracebacks.install()
    # From here on the variable decides, since a handler may change it. TorchServe takes only
    # the exact text "true" for true.
    os.environ["TS_DECODE_INPUT_REQUEST"] = str(spec.decode_input).lower()
    if spec.handler is not None:
        return importer.import_handler(spec.handler)
    return importer.import_script(spec.module, spec.script_file) if spec.module else None


def load(
    spec: WorkerSpec,
    code: Code,
    gpu: int | None,
    metrics: Metrics,
    on_warnings: Callable[[list[str]], None],
) -> Loaded:
    """`on_warnings` is called first, since a misspelt model_fn is a likely reason to fail."""
    if isinstance(code, str):
        if spec.module:  # A handler service looks for the script itself, by this name.
            os.environ["SAGEMAKER_PROGRAM"] = spec.module
        native = NativeRunner(spec, code, gpu, metrics)
        fuses_batches = not spec.is_service  # A `Transformer` mixes up a batch's headers.
        summary = {
            "hooks": [],
            "steps": [None, "handle", None],
            "mode": "native",
            "fuses_batches": fuses_batches,
        }
        return Loaded(
            native.context,
            native,
            None,
            summary,
            ErrorPolicy(spec.settings.error_details, {PREDICT: "handle"}),
        )

    own = yaml.safe_load(Path(spec.config_file).read_bytes()) if spec.config_file else None
    context = Context(
        spec.name, spec.model_dir, None, spec.batch_size, gpu, ts.__version__,
        spec.settings.limit_max_image_pixels, metrics, (own or {}) | spec.config_keys,
    )  # fmt: skip
    options = spec.settings
    pipeline = Pipeline(code, context, options)
    on_warnings(pipeline.warnings)
    if "stream_fn" in pipeline.hooks and spec.settings.engine != "direct":
        raise ModelError(needs_direct_engine("The script's stream_fn"))
    pipeline.load()
    for hook, seconds in pipeline.load_seconds.items():
        metrics.add_hook_time(hook, seconds)
    mode, runner, notes = executor.choose(pipeline, options.batch_mode, spec.batch_size)
    summary = {
        "hooks": list(pipeline.hooks),
        "steps": pipeline.steps,
        "mode": mode,
        "fuses_batches": mode != "loop",
        "task": pipeline.huggingface and pipeline.huggingface.task,
        "warnings": [*pipeline.model_warnings, *notes],
    }
    return Loaded(
        context,
        runner,
        pipeline,
        summary,
        ErrorPolicy(spec.settings.error_details, dict(enumerate(pipeline.steps))),
    )


def extend_context(spec: WorkerSpec, loaded: Loaded) -> None:
    context.extend(
        loaded.context,
        is_concurrent=spec.slots > 1,
        has_sessions=spec.settings.sessions,
        has_stream_fn="stream_fn" in loaded.summary["hooks"],
    )
