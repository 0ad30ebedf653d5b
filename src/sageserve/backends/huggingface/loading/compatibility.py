"""Tells the way out when a load needs a part of transformers 4, or of AWS's toolkit, that is gone.

This module does not import transformers, since every model's load passes through it.
"""

import contextlib
import logging
import re
import sys
from collections.abc import Iterator

from sageserve.errors import ModelError, text_of
from sageserve.models.source import HUGGINGFACE

_PIN = "pin `transformers<5` in code/requirements.txt"
_DROPPED_TASK = re.compile(r"The task (\S+) has been removed from transformers")
_UNKNOWN_MODEL = re.compile(r"has model type `([\w-]+)` but Transformers does not recognize")
_DROPPED_MODELS = re.compile(
    "deta|efficientformer|ernie_m|gptsan-japanese|graphormer|jukebox|mctct|mega|nat|nezha"
    "|open-llama|qdqbert|realm|retribert|speech_to_text_2|trajectory_transformer|transfo-xl|tvlt"
    "|van|vit_hybrid|xlm-prophetnet"
)
_MISSING_NAME = re.compile(
    r"cannot import name '(?P<name>\w+)' from '(?P<source>[\w.]+)'"
    r"|module '?(?P<module>[\w.]+)'? has no attribute '?(?P<attribute>\w+)"
    r"|No module named '(?P<package>[\w.]+)\.(?P<part>\w+)'"
)


@contextlib.contextmanager
def explaining_missing_parts() -> Iterator[None]:
    """Turn a load's failure into a `ModelError` with advice, if it is of a kind known here."""
    logging.getLogger("transformers.pipelines").addFilter(_explain_replaced_task)
    try:
        yield
    except Exception as error:
        cause = error.__cause__ if isinstance(error, ModelError) else error
        if cause is not None and (advice := _advice(text_of(cause))):
            raise ModelError(advice) from cause
        raise


def _explain_replaced_task(record: logging.LogRecord) -> bool:
    """Reword the warning with which transformers 5 gives a script another task than it asks for."""
    if str(record.msg).startswith("The task `image-to-text` has been removed"):
        record.args = ()
        record.msg = (
            f"{_task_advice('image-to-text')} Until then it gets image-text-to-text, which needs "
            "a text with each image and gives other replies."
        )
    return True


def _task_advice(task: str) -> str:
    return (
        f"The script asks for the task {task}, which only transformers 4 has. Either {_PIN}, or "
        f"load it with get_pipeline({task!r}, device, model_dir) from "
        f"{HUGGINGFACE}.transformers_utils, which sageserve provides."
    )


def _advice(complaint: str) -> str | None:
    """Return the way out of an error with this text, or None if it is of another kind."""
    missing = ""
    if match := _MISSING_NAME.match(complaint):
        module = match["source"] or match["module"] or match["package"]
        missing = f"{module}.{match['name'] or match['attribute'] or match['part']}"
    is_our_toolkit = hasattr(sys.modules.get(HUGGINGFACE), "IS_SAGESERVE")
    if is_our_toolkit and missing.startswith(f"{HUGGINGFACE}."):
        return (
            f"The script uses {missing}, which sageserve does not provide. Of AWS's toolkit it has "
            "content_types, decoder_encoder, HuggingFaceHandlerService, and the functions of "
            "transformers_utils that load a pipeline. Remove that use, or copy what it needs into "
            "the script: sageserve starts the server and downloads HF_MODEL_ID by itself."
        )
    version = getattr(sys.modules.get("transformers"), "__version__", "4.")
    if version.startswith("4."):
        return None
    if missing.startswith("transformers."):
        return (
            f"The model's code uses {missing}, which transformers {version} does not have. "
            f"If it was written for transformers 4, {_PIN}."
        )
    if match := _DROPPED_TASK.search(complaint):
        return _task_advice(match[1])
    match = _UNKNOWN_MODEL.search(complaint)
    if match and _DROPPED_MODELS.fullmatch(match[1]):
        return f"transformers 5 has dropped {match[1]} models. To serve this one, {_PIN}."
    return None
