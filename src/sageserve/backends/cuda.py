"""The state of CUDA in this process: which GPUs it uses, and whether it is still usable.

Selecting or synchronizing a GPU creates a context there, which takes hundreds of megabytes from the
worker that the GPU belongs to. So code that does either asks `gpus_in_use` first.
"""

import re

import torch

from sageserve.errors import SageserveError, text_of

# CUDA's manual says that the process must be relaunched after these. Out of memory is not one.
_LASTING = re.compile(
    r"(?:CUDA (?:\w+ )?(?:error|failure)|cudaError)[^\n]{0,40}?(?:device-side assert"
    r"|illegal (?:memory access|instruction)|misaligned address|unspecified launch failure"
    r"|hardware stack error|invalid program counter|not supported on global/shared address space"
    r"|launch timed out|uncorrectable (?:ECC|NVLink) error)"
)


class CudaUnusable(SageserveError):
    """No further request can be served in this process."""

    def __init__(self, damage: str) -> None:
        super().__init__(f"CUDA is unusable in its process: {damage}")


def gpus_in_use() -> list[int]:
    """List the GPUs on which torch holds memory. Asking neither starts CUDA nor takes any."""
    if not torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        return []
    return [gpu for gpu in range(torch.cuda.device_count()) if torch.cuda.memory_reserved(gpu)]


def warning_if_unusable() -> str | None:
    """Explain to the user, if torch cannot use the GPU that this worker was given."""
    if torch.cuda.is_available():
        return None
    reason = "CUDA is not available"
    try:
        torch.cuda.init()  # type: ignore[no-untyped-call]
    except Exception as error:
        reason = " ".join(str(error).split()).rstrip(".")
    advice = "Install a build of torch with CUDA"
    if version := torch.version.cuda:
        advice = (
            f"Choose an InferenceAmiVersion whose driver has CUDA {version}, or a build of torch "
            "for this driver"
        )
    return (
        f"The model is served on the CPU: nvidia-smi shows a GPU, but torch {torch.__version__} "
        f"cannot use it ({reason}). {advice}. If the CPU is what you want, set TS_NUMBER_OF_GPU=0."
    )


def damage_in(text: str) -> str | None:
    """Find the words with which CUDA reports a lasting error, if the text has them."""
    return found[0] if (found := _LASTING.search(text)) else None


def damage_from(error: BaseException | None) -> str | None:
    """Say what has broken CUDA, if this error or its causes tell of that, or else a trial does."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        # Other kinds of error often quote the request.
        if isinstance(error, RuntimeError) and (damage := damage_in(text_of(error))):
            return damage
        error = error.__context__ if error.__cause__ is None else error.__cause__
    # cuBLAS and cuDNN have their own words for it, and a script may have caught the error.
    try:
        for gpu in gpus_in_use():
            torch.cuda.synchronize(gpu)
    except RuntimeError as failure:
        if "out of memory" not in str(failure):
            return str(failure).partition("\n")[0]
    return None
