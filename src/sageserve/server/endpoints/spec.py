"""What a model's workers are told."""

from dataclasses import replace
from pathlib import Path

from sageserve.config.model import ModelConfig
from sageserve.config.settings import MIB, Settings
from sageserve.models.huggingface.download import Source
from sageserve.models.layout.contents import Layout
from sageserve.models.source import may_load_model
from sageserve.protocol.spec import WorkerSpec
from sageserve.system import machine


def worker_spec(
    settings: Settings,
    name: str,
    layout: Layout,
    config: ModelConfig,
    python: Path | None = None,
    gpus: list[str] | None = None,
) -> WorkerSpec:
    """Gather all that a worker needs from the endpoint's settings and the model's own."""
    script = layout.script
    is_native = layout.native_handler is not None
    options = replace(settings.for_model(config.file), batch_mode=config.batch_mode)
    if layout.pretrained or layout.adapter_base:
        options = replace(options, toolkit="huggingface")
    return WorkerSpec(
        name=name,
        public_name=_hub_id(settings, layout) or name,
        root=str(layout.root),
        model_dir=str(layout.pretrained or layout.root),
        adapter_base=str(layout.adapter_base) if layout.adapter_base else None,
        memory_per_copy=_memory_per_copy(settings, config),
        workers_per_copy=config.max_workers if config.share_model else 1,
        import_paths=[str(path) for path in layout.import_paths],
        module=script.module if script else None,
        script_file=str(script.file) if script and script.file else None,
        handler=settings.handler_for(layout.native_handler),
        is_service=not is_native,
        python=str(python) if python else None,
        config_file=str(layout.config_file) if layout.config_file else None,
        config_keys=config.yaml_keys(),
        settings=options,
        decode_input=is_native and settings.decode_input_request,
        envelope=settings.service_envelope if is_native else None,
        threads=config.threads,
        gpus=gpus or [],
        gpu_per_worker=_gpu_per_worker(settings, layout, len(gpus or [])),
        hides_gpus=config.hides_gpus,
        batch_size=config.batch_size,
        may_batch_by_default=config.may_batch_by_default,
        batch_delay=config.max_batch_delay,
        slots=config.slots if config.is_concurrent else 1,
        warmup=list(config.warmup),
        keeps_freed_memory=not settings.multi_model and settings.memory_limit_mb is None,
        reports_size=settings.memory_limit_mb is not None,
    )


def _hub_id(settings: Settings, layout: Layout) -> str | None:
    """Return the served model's id on the Hub, if HF_MODEL_ID has had it downloaded from there."""
    source = Source.from_settings(settings)
    is_downloaded = source and layout.pretrained and not source.local_folder
    return settings.hf_model_id if is_downloaded and not settings.multi_model else None


def _memory_per_copy(settings: Settings, config: ModelConfig) -> int:
    """Divide the memory among a model's copies, once, so that all workers load it alike.

    A multi-model endpoint counts all of its memory, since it can unload the other models.
    """
    limits = [size if settings.multi_model else free for size, free in machine.memory_limits()]
    if settings.memory_limit_mb:
        limits.append(settings.memory_limit_mb * MIB)
    return min(limits) // (1 if config.share_model else max(config.min_workers, 1))


def _gpu_per_worker(settings: Settings, layout: Layout, gpu_count: int) -> bool | None:
    """Whether each worker sees only its own GPU, or None if the script's import must decide.

    The default loader needs that, because tracing writes `cuda:0` into a model's code, and
    `map_location` moves only its tensors. Code that loads a model itself may want several GPUs.
    """
    if "gpu_per_worker" in settings.sources:
        return settings.gpu_per_worker
    if gpu_count < 2 or settings.handler_for(layout.native_handler) is not None:
        return False
    if layout.script is None:
        return True
    # Reading the source spares most scripts the second import that a late decision costs.
    return True if layout.script.file and not may_load_model(layout.script.file) else None
