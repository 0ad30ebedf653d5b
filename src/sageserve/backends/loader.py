"""Choosing and loading a model's backend, for a worker, stock TorchServe and `sageserve.testing`.

A load has three steps, between which a worker may start again in a fresh interpreter:
`import_code`, `make_context` and `load_backend`.
"""

import os
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import ts
import yaml

from sageserve.backends import guards
from sageserve.backends.concat import ConcatBackend
from sageserve.backends.context import ScopedContext, new_context
from sageserve.backends.failures import keep_export_errors
from sageserve.backends.huggingface.backend import HuggingFaceBackend
from sageserve.backends.huggingface.loading.compatibility import explaining_missing_parts
from sageserve.backends.interface import Backend, ModelBackend, ModelSetup
from sageserve.backends.pytorch.backend import PyTorchBackend
from sageserve.backends.pytorch.training_mode import training_mode_warnings
from sageserve.backends.request import ErrorPolicy
from sageserve.backends.runtimes.optimized import use_artifact
from sageserve.backends.script.backend import ScriptBackend
from sageserve.backends.script.hooks import UserScript, has_stream_fn
from sageserve.backends.script.importer import import_handler, import_script
from sageserve.backends.torchserve import TorchServeBackend, read_archive
from sageserve.config.settings import Settings
from sageserve.errors import ModelError, needs_direct_engine
from sageserve.protocol.spec import ModelSpec

# The first of these that recognizes a model serves it. The last one recognizes every model.
BACKENDS: list[type[ModelBackend]] = [HuggingFaceBackend, PyTorchBackend]

_HOW_TO_FUSE = (
    "A batch's requests run one by one. For one model call a batch, set "
    "SAGESERVE_BATCH_MODE=concat if rows are independent, or define batch_predict_fn."
)


@dataclass(frozen=True)
class LoadedModel:
    """A backend that is ready for requests, with what its load has found."""

    backend: Backend
    context: Any
    metrics: Any  # What `context.metrics` was before the load, in which a script may replace it.
    settings: Settings
    warnings: Sequence[str] = ()
    load_seconds: Mapping[str, float] = field(default_factory=dict)  # By the hook's name.

    @property
    def error_policy(self) -> ErrorPolicy:
        steps = self.backend.capabilities.steps
        return ErrorPolicy(self.settings.error_details, dict(enumerate(steps)))


@explaining_missing_parts()
def import_code(spec: ModelSpec) -> ModuleType | None:
    """Import a model's TorchServe handler, or else its script if it has one."""
    guards.install()
    keep_export_errors()
    if spec.decode_input is not None:
        # From here on the variable decides, since a handler may change it. TorchServe takes only
        # the exact text "true" for true.
        os.environ["TS_DECODE_INPUT_REQUEST"] = str(spec.decode_input).lower()
    if spec.handler is None:
        return import_script(spec.module, spec.script_file) if spec.module else None
    code = import_handler(spec.handler)
    if spec.module:  # A handler service looks for the script itself, by this name.
        os.environ["SAGEMAKER_PROGRAM"] = spec.module
    return code


def make_context(spec: ModelSpec, code: ModuleType | None, gpu: int | None, metrics: Any) -> Any:
    """Make the context that TorchServe's own worker would give this handler or script."""
    if spec.handler is not None:
        folder, (manifest, config) = spec.root, read_archive(spec.root)
    else:
        own = yaml.safe_load(Path(spec.config_file).read_bytes()) if spec.config_file else None
        folder, manifest, config = spec.model_dir, None, (own or {}) | spec.config_keys
    return new_context(
        model_name=spec.name,
        model_dir=folder,
        manifest=manifest,
        batch_size=spec.batch_size,
        gpu=gpu,
        mms_version=ts.__version__,
        limit_max_image_pixels=spec.settings.limit_max_image_pixels,
        metrics=metrics,
        model_yaml_config=config,
        is_concurrent=spec.slots > 1,
        has_sessions=spec.settings.sessions,
        has_stream_fn=code is not None and spec.handler is None and has_stream_fn(code),
    )


@explaining_missing_parts()
def load_backend(
    spec: ModelSpec,
    code: ModuleType | None,
    context: Any,
    warn: Callable[[list[str]], None],
    replace_forward: Callable[[Any], None] | None = None,
) -> LoadedModel:
    """Load a model, given what `import_code` has returned.

    `warn` gets the warnings about a script before its model loads, since a misspelt model_fn is a
    likely reason for that to fail. `replace_forward` is as in `ModelSetup`, and by default installs
    the folder's optimized artifact.
    """
    settings, metrics = spec.settings, context.metrics
    if code and spec.handler is not None:
        handler = TorchServeBackend(spec, code, context)
        _end_load(context)
        return LoadedModel(handler, context, metrics, settings)

    script = UserScript(code, context, settings)
    warn(script.warnings)
    if "stream_fn" in script.hooks and settings.stock_worker:
        warn(["stream_fn has no effect on TorchServe's own worker."])
    elif "stream_fn" in script.hooks and settings.engine != "direct":
        raise ModelError(needs_direct_engine("The script's stream_fn"))

    replace_forward = replace_forward or partial(use_artifact, Path(spec.root), code is not None)
    model_backend, seconds = _load_model(spec, script, replace_forward)
    warnings = training_mode_warnings(model_backend.model) if "model_fn" in script.hooks else []
    script.event_loop.end_load()
    _end_load(context)

    backend: Backend = ScriptBackend(script, model_backend) if code else model_backend
    shares_steps = backend.capabilities.shares_steps and spec.slots > 1
    if spec.batch_size > 1 and not (backend.capabilities.fuses_batches or shares_steps):
        if settings.batch_mode == "concat" and not backend.unfused_warning:
            backend = ConcatBackend(backend)
        else:
            warnings.append(backend.unfused_warning or _HOW_TO_FUSE)
    return LoadedModel(backend, context, metrics, settings, warnings, seconds)


def _end_load(context: Any) -> None:
    if isinstance(context, ScopedContext):
        context.end_load()


def _load_model(
    spec: ModelSpec, script: UserScript, replace_forward: Callable[[Any], None]
) -> tuple[ModelBackend, dict[str, float]]:
    """Choose the backend and run the hooks of the load. The dict has each hook's seconds."""
    hooks, seconds = script.hooks, {}

    def timed(name: str, function: Callable[..., Any], *arguments: Any) -> Any:
        began = time.perf_counter()
        result = function(*arguments)
        seconds[name] = time.perf_counter() - began
        return result

    if "pre_model_fn" in hooks:  # This hook may fetch the files that choose the backend.
        timed("pre_model_fn", hooks["pre_model_fn"].call, spec.model_dir)
    setup = ModelSetup(
        model_dir=Path(spec.model_dir),
        settings=spec.settings,
        gpu_id=script.context.system_properties["gpu_id"],
        batch_size=spec.batch_size,
        script=script.module,
        hooks=tuple(hooks),
        adapter_base=Path(spec.adapter_base) if spec.adapter_base else None,
        memory_per_copy=spec.memory_per_copy,
        workers_per_copy=spec.workers_per_copy,
        may_batch_by_default=spec.may_batch_by_default,
        public_name=spec.public_name,
        replace_forward=replace_forward,
    )
    kind = next(each for each in BACKENDS if each.recognizes(setup))
    if "model_fn" in hooks:
        model = timed("model_fn", hooks["model_fn"].call, spec.model_dir)
    else:
        model = timed("model_fn", kind.load_model, setup)
    backend = kind(setup, model)
    if "model_warmup_fn" in hooks:
        timed("model_warmup_fn", hooks["model_warmup_fn"].call, spec.model_dir, model)
    return backend, seconds
