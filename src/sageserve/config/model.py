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

MODEL_NAME = "model"  # Of an endpoint's only model.
SAGEMAKER_WAIT_MS = 60_000  # How long a real-time endpoint waits for an answer.
_MAX_RUNNING = 16_384  # Each such request holds a connection, and so a descriptor.


class _Key(NamedTuple):
    name: str  # In model-config.yaml and the `models=` block.
    kind: Validator
    strong: str | None  # The field of `Settings` that beats the `models=` block.
    weak: tuple[str, ...] = ()  # The fields that it beats, strongest first.
    weakest: str | None = None  # The field that even the model's own yaml beats.


_KEYS = {
    "batch_size": _Key("batchSize", COUNT, "batch_size"),
    "max_batch_delay": _Key("maxBatchDelay", MILLISECONDS, "max_batch_delay"),
    "batch_mode": _Key("batchMode", BATCH_MODE, "batch_mode"),
    "min_workers": _Key(
        "minWorkers", COUNT, "min_workers", ("default_workers", "server_workers"), "mms_workers"
    ),
    "max_workers": _Key("maxWorkers", COUNT, "max_workers"),
    "worker_concurrency": _Key("workerConcurrency", CONCURRENCY, "worker_concurrency"),
    "response_timeout": _Key(
        "responseTimeout", SECONDS, "response_timeout",
        ("default_timeout", "server_timeout_seconds", "server_timeout"), "mms_timeout",
    ),
    "startup_timeout": _Key(
        "startupTimeout", SECONDS, None, ("default_startup_timeout", "startup_timeout")
    ),
    "queue_size": _Key("jobQueueSize", COUNT, None, ("queue_size",), "mms_queue_size"),
    "share_model": _Key("shareModel", FLAG, "share_model"),
}  # fmt: skip
_THE_FIVE = ("batch_size", "max_batch_delay", "min_workers", "max_workers", "response_timeout")
# These modes need TorchServe's stock worker, or several processes for one worker.
_STOCK_MODES = ("parallelType", "asyncCommunication", "continuousBatching", "sequenceBatching")
_NO_FORK_ON_GPU = "the model has a GPU, and CUDA does not survive a fork"


class _Value(NamedTuple):
    value: Any
    source: str
    rank: int  # The lowest wins.


@dataclass(frozen=True)
class ModelConfig:
    batch_size: int
    max_batch_delay: int | None  # None leaves it to the direct engine.
    batch_mode: str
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
    gpu_ids: tuple[int, ...]  # The ids of the GPUs that its workers may use.
    hides_gpus: bool  # The user has asked for the CPU.
    sources: Mapping[str, str]  # By field name.
    file: Mapping[str, Any]  # The model's own yaml.
    warnings: tuple[str, ...]

    @property
    def is_concurrent(self) -> bool:
        return self.worker_concurrency > 1

    @property
    def slots(self) -> int:
        """The requests that a worker can have begun at one time."""
        return max(self.worker_concurrency, self.batch_size)

    @property
    def websockets_per_worker(self) -> int:
        return self.slots if self.is_concurrent else 1

    @property
    def thread_variables(self) -> dict[str, str]:
        """`torch.set_num_threads` would come too late for OpenBLAS."""
        return {"OMP_NUM_THREADS": str(self.threads)} if self.threads else {}

    def yaml_keys(self) -> dict[str, Any]:
        keys = {key.name: getattr(self, name) for name, key in _KEYS.items()}
        return keys | {"maxBatchDelay": self.max_batch_delay or 0}


def resolve_for(
    settings: Settings, user: UserConfig, cores: int, gpus: int, name: str, file: Path | None
) -> ModelConfig:
    block = user.model_block(name, is_only_model=not settings.multi_model)
    return resolve(settings, block, file, cores=cores, gpus=gpus)


def resolve(
    settings: Settings, block: Mapping[str, Any], file: Path | None, *, cores: int, gpus: int
) -> ModelConfig:
    """`block` is the model's entry in a user's `models=` block, and `file` its own yaml."""
    own = model_yaml.read(file) if file else {}
    keys = [key.name for key in _KEYS.values()]
    warnings = list(model_yaml.near_misses(own, file.name, keys)) if file else []
    modes = [key for key in _STOCK_MODES if str(own.get(key)).lower() not in ("none", "false", "")]
    if file and modes and not settings.stock_worker:
        engine = ", with the torchserve engine" if settings.engine == "direct" else ""
        raise ModelError(
            f"{file.name} sets {modes[0]}, which only TorchServe's own worker supports. "
            f"Set SAGESERVE_STOCK_WORKER=true{engine}, or remove the key."
        )
    one_worker = settings.multi_model or any(name in settings.sources for name in _THE_FIVE)
    one_worker |= "parallelType" in modes  # That one takes several cards.
    defaults = {
        "batch_size": 1,
        "max_batch_delay": None if settings.engine == "direct" else 100,
        "batch_mode": "loop",
        "min_workers": 1 if one_worker else gpus or cores,
        "max_workers": 1,
        "worker_concurrency": 1,
        "response_timeout": 600 if settings.batch_transform else 120,
        "startup_timeout": 3600,
        "queue_size": 100,
        "share_model": None,
    }
    chosen: dict[str, _Value] = {}
    for name, key in _KEYS.items():
        given = sorted(_given(key, settings, block, own, file), key=lambda value: value.rank)
        winner = chosen[name] = given[0] if given else _Value(defaults[name], "default", 99)
        # On a multi-model endpoint, the variables are there to be overruled by each model.
        if winner.rank >= 0:
            warnings += [_overruled(v, winner) for v in given if v.value != winner.value]
    for limit, fallback in SIZE_LIMITS.items():
        if getattr(settings, fallback) not in (None, getattr(settings, limit)):
            warnings.append(_overruled(_field(settings, fallback), _field(settings, limit)))

    least, most = chosen["min_workers"], chosen["max_workers"]
    if least.value > most.value:
        # The minimum wins unless a stronger source set the maximum.
        winner, loser = (most, least) if most.rank < least.rank else (least, most)
        chosen["min_workers"] = chosen["max_workers"] = winner
        if loser.source != "default" and (winner.rank >= 0 or loser.rank < 0):
            warnings.append(
                f"{_overruled(loser, winner)} The minimum of workers cannot be above the maximum."
            )
    if settings.stock_worker:  # TorchServe itself never adds a worker.
        chosen["max_workers"] = chosen["min_workers"]
    size, least, most = chosen["batch_size"], chosen["min_workers"], chosen["max_workers"]
    if size.value * least.value > _MAX_RUNNING:
        raise SettingError(
            f"{size.source} ({size.value}) times the workers ({least.value}, from {least.source}) "
            f"must be at most {_MAX_RUNNING}. Lower one of them."
        )
    if most.value > (room := _MAX_RUNNING // size.value):  # TorchServe never grows to it.
        warnings.append(
            f"{most.source} ({most.value}) is lowered to {room}, since at most {_MAX_RUNNING} "
            "requests may run at once."
        )
        most = chosen["max_workers"] = most._replace(value=room)
    delay = chosen["max_batch_delay"]
    if size.value > 1 and (delay.value or 0) >= SAGEMAKER_WAIT_MS:
        warnings.append(
            f"{delay.source} is {delay.value} ms: a lone caller would wait for a full batch "
            "longer than the 60 s that SageMaker waits for an answer. Try 10 to 100 ms."
        )
    warnings += _check_concurrency(chosen["worker_concurrency"], size, settings)
    requests = model_yaml.read_requests(own, file.name) if file else ()
    if requests and settings.stock_worker:
        warnings.append(
            f"{model_yaml.KEY} has no effect with SAGESERVE_STOCK_WORKER. Warm the model up in its "
            "handler's initialize, or in model_warmup_fn."
        )
    gpu_ids, share = model_yaml.gpu_ids(own, gpus), chosen["share_model"]
    if gpu_ids or settings.stock_worker:
        chosen["share_model"] = share._replace(value=False)
        if share.value:
            reason = "SAGESERVE_STOCK_WORKER is set" if settings.stock_worker else _NO_FORK_ON_GPU
            warnings.append(
                f"{share.source} has no effect, because {reason}. Each worker loads the model "
                "for itself."
            )
    return ModelConfig(
        **{name: value.value for name, value in chosen.items()},
        queue_timeout=settings.queue_timeout,
        max_sessions=settings.max_sessions if settings.sessions else 0,
        session_seconds=settings.session_seconds,
        threads=None if settings.has_thread_count else max(1, cores // most.value),
        gpu_ids=gpu_ids,
        hides_gpus=settings.number_of_gpu == 0 or model_yaml.asks_for_cpu(own),
        warmup=requests,
        sources={name: value.source for name, value in chosen.items()},
        file=own,
        warnings=tuple(warnings),
    )


def _check_concurrency(concurrency: _Value, size: _Value, settings: Settings) -> Iterator[str]:
    if concurrency.value == 1:
        return
    if settings.engine != "direct":
        raise ModelError(needs_direct_engine(concurrency.source, settings.stock_worker))
    if size.value > (most := MAX_CONCURRENCY):
        raise SettingError(
            f"With {concurrency.source}, each request of a batch takes a thread, so "
            f"{size.source} ({size.value}) must be at most {most}. Lower it."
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
    def parsed(value: object, source: str, rank: int) -> _Value:
        return _Value(key.kind.parse(value, source), source, rank)

    if key.strong and key.strong in settings.sources:
        yield _field(settings, key.strong)
    # TorchServe reads 0 there as unset. A delay of 0 has a meaning of its own.
    unset = (None, -1, 0) if key.kind in (COUNT, SECONDS) else (None, -1)
    if block.get(key.name) not in unset:
        yield parsed(block[key.name], f"{key.name} in {block.get('source', 'models')}=", 1)
    for rank, name in enumerate(key.weak, 2):
        if getattr(settings, name):
            yield _field(settings, name, rank)
    if file and own.get(key.name) is not None:
        yield parsed(own[key.name], f"{key.name} in {file.name}", -1 if settings.multi_model else 9)
    if key.weakest and getattr(settings, key.weakest):
        yield _field(settings, key.weakest, 10)


def _field(settings: Settings, name: str, rank: int = 0) -> _Value:
    return _Value(getattr(settings, name), settings.sources[name], rank)


def _overruled(loser: _Value, winner: _Value) -> str:
    return f"{loser.source} ({loser.value}) is overruled by {winner.source} ({winner.value})."


_SHORTEST, _LONGEST = 0.002, 0.1


def automatic_delay(batch_seconds: float) -> float:
    """To go without the latecomers costs one more call of the model, so half of one is worth it."""
    return min(max(batch_seconds / 2, _SHORTEST), _LONGEST)
