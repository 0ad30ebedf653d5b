"""Which of the files that a loaded model has mapped are its weights, and so count in full.

The kernel cannot say which pages a request will read, so this goes by signs. A file that is left
out here still counts as far as it has been read.
"""

import re
import sys

from sageserve.server.endpoints.memory import Memory
from sageserve.system.mapped_files import MappedFile

_PREFIXES = "|".join(map(re.escape, ["/usr", "/usr/local", sys.base_prefix]))
# Installed software, such as fonts and a tokenizer's dictionary, and shared memory.
_NOT_WEIGHTS = re.compile(
    rf"^({_PREFIXES})/(lib|lib64|share)/|/(site|dist)-packages/|\.so(\.\d+)*$|^/memfd:|^/SYSV"
)
_NEARLY_ALL = 0.9


def find_weights(
    memory: Memory, pids: list[int], *, has_code: bool, has_gpu: bool
) -> list[MappedFile]:
    """List a model's mapped weights. During its load, a file may be mapped only to be copied."""
    footprint = memory.footprint
    footprint.forget(pids)
    files = [file for file in footprint.files_of(pids) if not _NOT_WEIGHTS.search(file.path)]
    if not files:
        return []
    # One small tensor keeps a whole file mapped, after the rest went to a GPU or became float32.
    read = [file for file in files if file.resident >= _NEARLY_ALL * file.size]
    if has_gpu or max(footprint.of_workers([pid]) for pid in pids) >= 2 * _size(read):
        files = [file for file in files if file not in read]
    if not (has_code and files):
        return files
    of_all_models = footprint.of_server() - footprint.without_models()
    room_if_alone = memory.headroom() + of_all_models - memory.reserve - footprint.of_workers(pids)
    return _without_tables(files, room_if_alone)


def _without_tables(files: list[MappedFile], room: int) -> list[MappedFile]:
    """Leave out a script's lookup tables, of which requests read little.

    A table is marked for random access, or is not safetensors and would not fit in the room.
    """
    files = [file for file in files if not file.is_random_access]
    certain = [file for file in files if file.is_safetensors()]
    doubtful = [file for file in files if file not in certain]
    while doubtful and _size(certain + doubtful) > room:
        # The largest file goes, with those of a like size, which may be the table's other shards.
        largest = max(file.size for file in doubtful)
        doubtful = [file for file in doubtful if file.size < largest / 2]
    return certain + doubtful


def _size(files: list[MappedFile]) -> int:
    return sum(file.size for file in files)
