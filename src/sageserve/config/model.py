"""One model's batching, workers and timeouts, settled from every source that may set them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from sageserve.config import model_yaml
from sageserve.config.model_yaml import WarmupRequest
from sageserve.config.settings import SIZE_LIMITS, Settings
from sageserve.config.user import UserConfig
from sageserve.config.validators import (
    BATCH_MODE,
    CONCURRENCY,
    COUNT,
    FLAG,
    MAX_CONCURRENCY,
    MILLISECONDS,
    SECONDS,
    Validator,
)
from sageserve.errors import ModelError, SettingError, needs_direct_engine

MODEL_NAME = "model"  # The name of an endpoint's only model.
SAGEMAKER_WAIT_MS = 60_000  # How long a real-time endpoint waits for an answer.
_MAX_RUNNING = 16_384  # The most requests at once. Each holds a connection's descriptor.
_SHARED_STEPS_CONCURRENCY = 64
_MIN_AUTOMATIC_DELAY, _MAX_AUTOMATIC_DELAY = 0.002, 0.1  # Seconds.


class _Key(NamedTuple):
    """The sources that may set one field of `ModelConfig`."""

    name: str  # The key in model-config.yaml and in the `models=` block.
    validator: Validator
    strong: str | None  # The field of `Settings` that beats the `models=` block.
    weak: tuple[str, ...] = ()  # The fields that the block beats, strongest first.
    weakest: str | None = None  # The field that even the model's own yaml beats.


_WEAK_TIMEOUTS = ("default_timeout", "server_timeout_seconds", "server_timeout")
_KEYS = {  # The sources of each field of `ModelConfig`.
    "batch_size": _Key("batchSize", COUNT, "batch_size"),
    "max_batch_delay": _Key("maxBatchDelay", MILLISECONDS, "max_batch_delay"),
    "batch_mode": _Key("batchMode", BATCH_MODE, "batch_mode"),
    "min_workers": _Key(
        "minWorkers", COUNT, "min_workers", ("default_workers", "server_workers"), "mms_workers"
    ),
    "max_workers": _Key("maxWorkers", COUNT, "max_workers"),
    "worker_concurrency": _Key("workerConcurrency", CONCURRENCY, "worker_concurrency"),
    "response_timeout": _Key(
        "responseTimeout", SECONDS, "response_timeout", _WEAK_TIMEOUTS, "mms_timeout"
    ),
    "startup_timeout": _Key(
        "startupTimeout", SECONDS, None, ("default_startup_timeout", "startup_timeout")
    ),
    "queue_size": _Key("jobQueueSize", COUNT, None, ("queue_size",), "mms_queue_size"),
    "share_model": _Key("shareModel", FLAG, "share_model"),
}
# The SAGEMAKER_TS_* variables. As in sagemaker-pytorch-inference, setting any of them makes one
# worker the default, so that an endpoint that moves here does not load more copies of its model.
_TS_FIELDS = ("batch_size", "max_batch_delay", "min_workers", "max_workers", "response_timeout")
# These modes need TorchServe's stock worker, or several processes for one worker.
_STOCK_MODES = ("parallelType", "asyncCommunication", "continuousBatching", "sequenceBatching")
# The ranks of the sources, of which the lowest wins. Weak fields count up from `_WEAK`.
_MULTI_MODEL_YAML, _STRONG, _BLOCK, _WEAK, _YAML, _WEAKEST, _DEFAULT = -1, 0, 1, 2, 9, 10, 99


class _Value(NamedTuple):
    """A value, with the source that gave it."""

    value: Any
    source: str
    rank: int


@dataclass(frozen=True)
class ModelConfig:
    """The values in force for one model."""

    batch_size: int
    max_batch_delay: int | None  # None leaves it to the direct engine.
    batch_mode: str
    may_batch_by_default: bool  # No batch size is given, so the backend may ask for batches.
    min_workers: int
    max_workers: int
    worker_concurrency: int
    response_timeout: int
    startup_timeout: int
    queue_size: int
    queue_timeout: int
    max_sessions: int  # 0 when sessions are off.
    session_seconds: int
    share_model: bool | None  # None leaves it to what the model's folder holds.
    warmup: tuple[WarmupRequest, ...]
    threads: int | None  # Each worker's share of the cores, or None if the user has chosen.
    gpu_ids: tuple[int, ...]  # The GPUs that its workers may use.
    hides_gpus: bool  # The user has asked for the CPU.
    sources: Mapping[str, str]  # Where each value came from, by field name.
    file: Mapping[str, Any]  # The model's own yaml.
    warnings: tuple[str, ...]

    @property
    def is_concurrent(self) -> bool:
        return self.worker_concurrency > 1

    @property
    def slots(self) -> int:
        """How many requests a worker can be running at one time."""
        return max(self.worker_concurrency, self.batch_size)

    @property
    def websockets_per_worker(self) -> int:
        return self.slots if self.is_concurrent else 1

    @property
    def thread_variables(self) -> dict[str, str]:
        """The variable that limits threads. `torch.set_num_threads` is too late for OpenBLAS."""
        return {"OMP_NUM_THREADS": str(self.threads)} if self.threads else {}

    def check_engine(self, settings: Settings) -> None:
        """Raise if the engine cannot serve this config, once the model's files have chosen one."""
        if self.is_concurrent and settings.engine != "direct":
            source = self.sources["worker_concurrency"]
            raise ModelError(needs_direct_engine(source, settings.stock_worker))

    def yaml_keys(self) -> dict[str, Any]:
        """Return the values in force, under the names that model-config.yaml uses."""
        keys = {key.name: getattr(self, name) for name, key in _KEYS.items()}
        return keys | {"maxBatchDelay": self.max_batch_delay or 0}


def resolve_for(
    settings: Settings,
    user: UserConfig,
    cores: int,
    gpus: int,
    name: str,
    file: Path | None,
    shares_steps: bool = False,
) -> ModelConfig:
    """Settle the config of the model with this name, whose own yaml is `file`."""
    block = user.model_block(name, is_only_model=not settings.multi_model)
    return resolve(settings, block, file, cores=cores, gpus=gpus, shares_steps=shares_steps)


def resolve(
    settings: Settings,
    block: Mapping[str, Any],
    file: Path | None,
    *,
    cores: int,
    gpus: int,
    shares_steps: bool = False,
) -> ModelConfig:
    """Settle a model's config. `block` is its entry in `models=`, and `file` its own yaml.

    A model that `shares_steps` is quickest with all of its requests in one worker on each device.
    """
    own = model_yaml.read(file) if file else {}
    warnings: list[str] = []
    if file:
        warnings += model_yaml.near_misses(own, file.name, [key.name for key in _KEYS.values()])
    modes = _stock_modes(own, file, settings)
    given = {
        name: sorted(_given(key, settings, block, own, file), key=lambda value: value.rank)
        for name, key in _KEYS.items()
    }
    # With parallelType, one worker takes several GPUs.
    defaults = _defaults(settings, 1 if "parallelType" in modes else gpus or cores)
    is_serial = bool(given["worker_concurrency"]) and given["worker_concurrency"][0].value == 1
    if shares_steps and settings.engine == "direct" and not is_serial:
        defaults["worker_concurrency"] = _SHARED_STEPS_CONCURRENCY
        defaults["min_workers"] = defaults["min_workers"] if gpus else 1
    chosen: dict[str, _Value] = {}
    for name, values in given.items():
        winner = chosen[name] = values[0] if values else _Value(defaults[name], "default", _DEFAULT)
        # On a multi-model endpoint, the variables are there to be overruled by each model.
        if winner.rank != _MULTI_MODEL_YAML:
            warnings += [_overruled(each, winner) for each in values if each.value != winner.value]
    for limit, fallback in SIZE_LIMITS.items():
        if getattr(settings, fallback) not in (None, getattr(settings, limit)):
            warnings.append(_overruled(_field(settings, fallback), _field(settings, limit)))

    size, delay = chosen["batch_size"], chosen["max_batch_delay"]
    chosen["min_workers"], chosen["max_workers"] = _settle_workers(chosen, settings, warnings)
    if size.value > 1 and (delay.value or 0) >= SAGEMAKER_WAIT_MS:
        warnings.append(
            f"{delay.source} is {delay.value} ms: a lone caller would wait for a full batch "
            "longer than the 60 s that SageMaker waits for an answer. Try 10 to 100 ms."
        )
    warnings += _check_concurrency(chosen["worker_concurrency"], size)
    requests = model_yaml.warmup_requests(own, file.name) if file else ()
    if requests and settings.stock_worker:
        warnings.append(
            f"{model_yaml.WARMUP_KEY} has no effect with SAGESERVE_STOCK_WORKER. Warm the model up "
            "in its handler's initialize, or in model_warmup_fn."
        )
    gpu_ids = model_yaml.gpu_ids(own, gpus, warnings)
    chosen["share_model"] = _settle_sharing(chosen["share_model"], settings, gpu_ids, warnings)
    # Concurrent workers and TorchServe's own do not get their batches from the pool.
    is_pooled = chosen["worker_concurrency"].value == 1 and not settings.stock_worker
    return ModelConfig(
        **{name: value.value for name, value in chosen.items()},
        may_batch_by_default=size.rank == _DEFAULT and is_pooled,
        queue_timeout=settings.queue_timeout,
        max_sessions=settings.max_sessions if settings.sessions else 0,
        session_seconds=settings.session_seconds,
        threads=None if settings.has_thread_count else max(1, cores // chosen["max_workers"].value),
        gpu_ids=gpu_ids,
        hides_gpus=settings.number_of_gpu == 0 or model_yaml.asks_for_cpu(own),
        warmup=requests,
        sources={name: value.source for name, value in chosen.items()},
        file=own,
        warnings=tuple(warnings),
    )


def _stock_modes(own: Mapping[str, Any], file: Path | None, settings: Settings) -> list[str]:
    """List the yaml's modes that need TorchServe's own worker, or raise if that is not in use."""
    modes = [key for key in _STOCK_MODES if str(own.get(key)).lower() not in ("none", "false", "")]
    if file and modes and not settings.stock_worker:
        engine = ", with the torchserve engine" if settings.engine == "direct" else ""
        raise ModelError(
            f"{file.name} sets {modes[0]}, which only TorchServe's own worker supports. "
            f"Set SAGESERVE_STOCK_WORKER=true{engine}, or remove the key."
        )
    return modes


def _defaults(settings: Settings, workers: int) -> dict[str, Any]:
    """Return the default of each key. A maximum of workers is later raised to the minimum."""
    one_worker = settings.multi_model or any(name in settings.sources for name in _TS_FIELDS)
    return {
        "batch_size": 1,
        "max_batch_delay": None if settings.engine == "direct" else 100,
        "batch_mode": "loop",
        "min_workers": 1 if one_worker else workers,
        "max_workers": 1,
        "worker_concurrency": 1,
        "response_timeout": 600 if settings.batch_transform else 120,
        "startup_timeout": 3600,
        "queue_size": 100,
        "share_model": None,
    }


def _settle_workers(
    chosen: Mapping[str, _Value], settings: Settings, warnings: list[str]
) -> tuple[_Value, _Value]:
    """Return a minimum and a maximum of workers that fit each other and the batch size."""
    size, low, high = chosen["batch_size"], chosen["min_workers"], chosen["max_workers"]
    if low.value > high.value:
        # The minimum wins unless a stronger source set the maximum.
        winner, loser = (high, low) if high.rank < low.rank else (low, high)
        low = high = winner
        is_intended = winner.rank == _MULTI_MODEL_YAML and loser.rank != _MULTI_MODEL_YAML
        if loser.rank != _DEFAULT and not is_intended:
            warnings.append(
                f"{_overruled(loser, winner)} The minimum of workers cannot be above the maximum."
            )
    if settings.stock_worker:  # TorchServe itself never adds a worker.
        high = low
    if size.value * low.value > _MAX_RUNNING:
        raise SettingError(
            f"{size.source} ({size.value}) times the workers ({low.value}, from {low.source}) "
            f"must be at most {_MAX_RUNNING}. Lower one of them."
        )
    # A maximum that is too high is no error, since TorchServe itself would never grow to it.
    if high.value > (room := _MAX_RUNNING // size.value):
        warnings.append(
            f"{high.source} ({high.value}) is lowered to {room}, since at most {_MAX_RUNNING} "
            "requests may run at once."
        )
        high = high._replace(value=room)
    return low, high


def _settle_sharing(
    share: _Value, settings: Settings, gpu_ids: tuple[int, ...], warnings: list[str]
) -> _Value:
    """Turn off the sharing of a model whose workers cannot be forked from its load."""
    if settings.stock_worker:
        reason = "SAGESERVE_STOCK_WORKER is set"
    elif gpu_ids:
        reason = "the model has a GPU, and CUDA does not survive a fork"
    else:
        return share
    if share.value:
        warnings.append(
            f"{share.source} has no effect, because {reason}. Each worker loads the model "
            "for itself."
        )
    return share._replace(value=False)


def _check_concurrency(concurrency: _Value, size: _Value) -> Iterator[str]:
    """Raise if a concurrency cannot work, and yield a warning if it is too low for its batches."""
    if concurrency.value == 1:
        return
    if size.value > MAX_CONCURRENCY:
        raise SettingError(
            f"With {concurrency.source}, each request of a batch takes a thread, so "
            f"{size.source} ({size.value}) must be at most {MAX_CONCURRENCY}. Lower it."
        )
    if size.value > 1 and concurrency.value < 2 * size.value:
        yield (
            f"{concurrency.source} ({concurrency.value}) counts requests, so a worker cannot "
            f"decode one full batch of {size.value} while it runs another. Try {2 * size.value}."
        )


def _given(
    key: _Key,
    settings: Settings,
    block: Mapping[str, Any],
    own: Mapping[str, Any],
    file: Path | None,
) -> Iterator[_Value]:
    """Yield the value of each source that sets this key."""

    def parsed(value: object, source: str, rank: int) -> _Value:
        return _Value(key.validator.parse(value, source), source, rank)

    if key.strong and key.strong in settings.sources:
        yield _field(settings, key.strong)
    # TorchServe reads 0 in the block as unset, except for a delay, where 0 has a meaning.
    unset = (None, -1, 0) if key.validator in (COUNT, SECONDS) else (None, -1)
    if block.get(key.name) not in unset:
        yield parsed(block[key.name], f"{key.name} in {block.get('source', 'models')}=", _BLOCK)
    for rank, name in enumerate(key.weak, _WEAK):
        if getattr(settings, name):
            yield _field(settings, name, rank)
    if file and own.get(key.name) is not None:
        rank = _MULTI_MODEL_YAML if settings.multi_model else _YAML
        yield parsed(own[key.name], f"{key.name} in {file.name}", rank)
    if key.weakest and getattr(settings, key.weakest):
        yield _field(settings, key.weakest, _WEAKEST)


def _field(settings: Settings, name: str, rank: int = _STRONG) -> _Value:
    return _Value(getattr(settings, name), settings.sources[name], rank)


def _overruled(loser: _Value, winner: _Value) -> str:
    return f"{loser.source} ({loser.value}) is overruled by {winner.source} ({winner.value})."


def automatic_delay(batch_seconds: float) -> float:
    """Return how many seconds to wait for a batch to fill, given how long one takes to run.

    Leaving late requests out costs another call of the model, so waiting half of one pays off.
    """
    return min(max(batch_seconds / 2, _MIN_AUTOMATIC_DELAY), _MAX_AUTOMATIC_DELAY)
