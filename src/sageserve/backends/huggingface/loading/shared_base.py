"""One copy of a base's weights for all adapters, also where its own files cannot be mapped.

transformers maps a file whose tensors it can use as they are, and processes share those pages. If
it has to widen or unpickle them, each process gets its own. So the first load writes such a base to
the server's temp folder, in the form that is needed, and all loads map that file.
"""

import contextlib
import fcntl
import hashlib
import os
import zipfile
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file

from sageserve.backends.huggingface.loading.weights import is_mapped, read_meta_tensors
from sageserve.logs.loggers import log
from sageserve.models.huggingface.file_names import MODEL_WEIGHTS
from sageserve.models.huggingface.weight_files import files_to_load
from sageserve.protocol.spec import WORKSPACE_VARIABLE

_HALF_TYPES = (torch.float16, torch.bfloat16)


def link_mappable_weights(folder: Path, dtype: torch.dtype | str) -> None:
    """Make a linked folder's weights ones that transformers maps, when it loads them as `dtype`.

    Weights are only ever widened here, which is exact. How they are narrowed depends on the model.
    """
    files, workspace = files_to_load(folder), os.environ.get(WORKSPACE_VARIABLE)
    widens = dtype == torch.float32
    if not workspace or all(_is_used_as_it_is(file, widens) for file in files):
        return
    try:
        converted = _converted(files, widens, Path(workspace, "bases"))
    except (OSError, SafetensorError) as error:
        text = "This model has its own copy of its base, since none could be written to %s: %s"
        log.warning(text, workspace, error)
        return
    link = folder / MODEL_WEIGHTS[0]  # transformers prefers this file to all others.
    link.unlink(missing_ok=True)
    link.symlink_to(converted)


def _is_used_as_it_is(file: Path, widens: bool) -> bool:
    return _can_be_mapped(file) and not (widens and _is_mostly_half(file))


def _is_mostly_half(file: Path) -> bool:
    tensors = read_meta_tensors(file).values()
    half = sum(each.numel() for each in tensors if each.dtype in _HALF_TYPES)
    return 2 * half > sum(each.numel() for each in tensors)


def _can_be_mapped(file: Path) -> bool:
    """Tell it from torch's older format, and from safetensors that the library has to align."""
    if file.suffix != ".safetensors":
        return zipfile.is_zipfile(file)
    with safe_open(file, "pt") as opened:
        return all(is_mapped(opened.get_tensor(name)) for name in opened.keys()[:1])


def _converted(files: list[Path], widens: bool, store: Path) -> Path:
    """Return the converted form of these files, which stays for as long as this process lives."""
    stats = [file.stat() for file in files]
    # Another base may get a deleted one's inode, with the same size and the date from its archive.
    # Only the time of the last change to the inode is sure to differ.
    identity = [widens, *((s.st_dev, s.st_ino, s.st_size, s.st_ctime_ns) for s in stats)]
    target = store / f"{hashlib.sha256(repr(identity).encode()).hexdigest()[:32]}.safetensors"
    store.mkdir(exist_ok=True)
    turn = os.open(store, os.O_RDONLY)
    try:
        fcntl.flock(turn, fcntl.LOCK_EX)  # Loads that come together wait for the first.
        if not target.exists():
            _remove_unused(store)
            _write(files, widens, target)
        fcntl.flock(os.open(target, os.O_RDONLY), fcntl.LOCK_SH)  # This marks it as being in use.
    finally:
        os.close(turn)
    return target


def _remove_unused(store: Path) -> None:
    """Remove the bases that no process has locked, and what a killed load has left half written."""
    for path in store.iterdir():
        with contextlib.suppress(OSError), open(path, "rb") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            path.unlink()


def _write(files: list[Path], widens: bool, target: Path) -> None:
    tensors = {}
    for file in files:
        is_safetensors = file.suffix == ".safetensors"
        content = load_file(file) if is_safetensors else torch.load(file, "cpu", weights_only=True)
        for name in list(content):
            if torch.is_tensor(tensor := content.pop(name)):
                dtype = torch.float32 if widens and tensor.dtype in _HALF_TYPES else tensor.dtype
                # A pickle's tied weights share a storage, which safetensors refuses.
                tensors[name] = tensor.to(dtype, copy=True).contiguous()
    unfinished = target.with_suffix(".unfinished")
    try:
        save_file(tensors, unfinished, {"format": "pt"})
        unfinished.rename(target)
    finally:
        unfinished.unlink(missing_ok=True)
    text = "Converted the base's weights into %s (%d MiB), which its adapters share."
    log.info(text, target, target.stat().st_size // 2**20)
