"""llama-server's set-ups, and the best of them that `llama-tuning` has found on this machine."""

import json
from dataclasses import asdict, dataclass

from benchmarks.environments import llama_server
from benchmarks.plan import WORK, WORKERS, Workload

_BEST = WORK / "llama-tuning.json"
_SLOT_TOKENS = 256


@dataclass(frozen=True)
class Setup:
    """The flags of llama-server that the tuning varies."""

    slots: int  # Of all its processes together.
    processes: int = 1
    threads: int = WORKERS  # Of all its processes together.
    unified_cache: bool = False
    cache_type: str = "f32"
    flash_attention: str = "off"
    micro_batch: int = 512

    @property
    def flags(self):
        slots = self.slots // self.processes
        return (
            f"-t {self.threads // self.processes} -np {slots} -c {slots * _SLOT_TOKENS} "
            f"{'-kvu' if self.unified_cache else '-no-kvu'} -fa {self.flash_attention} "
            f"-ctk {self.cache_type} -ctv {self.cache_type} -ub {self.micro_batch}"
        )

    @property
    def workload(self):
        return Workload("chat", workers=self.processes, flags=tuple(self.flags.split()))

    def __str__(self):
        return f"`{self.flags}`" + (f" in {self.processes} processes" if self.processes > 1 else "")


def _read():
    return json.loads(_BEST.read_text()) if _BEST.exists() else {}


def _key(contender, callers):
    """Each build has its own best set-up, which serves for both sizes of its weights."""
    return f"{llama_server(contender)} {callers}"


def is_tuned(contender, callers):
    return _key(contender, callers) in _read()


def best(contender, callers):
    """The best set-up, or before any tuning the one that the tuning starts from."""
    return Setup(**_read().get(_key(contender, callers), {"slots": callers}))


def keep(contender, callers, setup):
    _BEST.write_text(json.dumps(_read() | {_key(contender, callers): asdict(setup)}))
