"""llama-server's set-ups, and the best of them that `llama-tuning` has found on this machine."""

import json
from dataclasses import asdict, dataclass

from benchmarks.environments import llama_server
from benchmarks.plan import WORK, WORKERS, Workload

_BEST = WORK / "llama-tuning.json"


@dataclass(frozen=True)
class Setup:
    slots: int  # Of all its processes together.
    processes: int = 1
    threads: int = WORKERS  # Of all its processes together.
    slot_tokens: int = 256
    unified_cache: bool = False
    cache_type: str = "f32"
    flash_attention: str = "off"
    batch: int = 2048
    micro_batch: int = 512

    @property
    def flags(self):
        slots = self.slots // self.processes
        return (
            f"-t {self.threads // self.processes} -np {slots} -c {slots * self.slot_tokens} "
            f"{'-kvu' if self.unified_cache else '-no-kvu'} -fa {self.flash_attention} "
            f"-ctk {self.cache_type} -ctv {self.cache_type} -b {self.batch} -ub {self.micro_batch}"
        )

    @property
    def workload(self):
        return Workload("chat", workers=self.processes, flags=tuple(self.flags.split()))

    def __str__(self):
        return f"`{self.flags}`" + (f" in {self.processes} processes" if self.processes > 1 else "")


def _read():
    return json.loads(_BEST.read_text()) if _BEST.exists() else {}


def _key(callers):
    """Another build has another best."""
    return f"{llama_server().replace(str(WORK), '')} {callers}"


def is_tuned(callers):
    return _key(callers) in _read()


def best(callers):
    """Before any tuning, this is the set-up that the tuning starts from."""
    return Setup(**_read().get(_key(callers), {"slots": callers}))


def keep(callers, setup):
    _BEST.write_text(json.dumps(_read() | {_key(callers): asdict(setup)}))
