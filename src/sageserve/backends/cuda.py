"""The state of CUDA in this process: which GPUs it uses, and whether it is still usable.

Selecting or synchronizing a GPU creates a context there, which takes hundreds of megabytes from the
worker that the GPU belongs to. So code that does either asks `gpus_in_use` first.
"""

import re

import torch

from sageserve.errors import SageserveError, text_of

# After a sticky error, CUDA is unusable until the process ends. Out of memory is not one.
_STICKY_ERROR = re.compile(
    r"(?:CUDA (?:\w+ )?(?:error|failure)|cudaError)[^\n]{0,40}?(?:device-side assert"
    r"|illegal (?:memory access|instruction)|misaligned address|unspecified launch failure"
    r"|hardware stack error|invalid program counter|not supported on global/shared address space"
    r"|launch timed out|uncorrectable (?:ECC|NVLink) error)"
)


class CudaUnusable(SageserveError):
    """No further request can be served in this process."""

    def __init__(self, sticky_error: str) -> None:
        super().__init__(f"CUDA is unusable in its process: {sticky_error}")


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


def sticky_error_in(text: str) -> str | None:
    """Find the words with which CUDA reports a sticky error, if the text has them."""
    return found[0] if (found := _STICKY_ERROR.search(text)) else None


def find_sticky_error(error: BaseException | None) -> str | None:
    """Look for a sticky error in an exception and its causes, and then by synchronizing."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        # Other kinds of error often quote the request.
        if isinstance(error, RuntimeError) and (found := sticky_error_in(text_of(error))):
            return found
        error = error.__context__ if error.__cause__ is None else error.__cause__
    # cuBLAS and cuDNN have their own words for such errors, and a script may have caught the error.
    try:
        for gpu in gpus_in_use():
            torch.cuda.synchronize(gpu)
    except RuntimeError as failure:
        if "out of memory" not in str(failure):
            return str(failure).partition("\n")[0]
    return None
