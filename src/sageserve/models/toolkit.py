"""What a script's source says about the toolkit that it was written for, without running it."""

import ast
from pathlib import Path

HUGGINGFACE = "sagemaker_huggingface_inference_toolkit"


def needs_huggingface(script: Path) -> bool:
    """Whether it imports AWS's Hugging Face toolkit, and cannot do without."""
    for node in _parse(script).body:
        names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        if isinstance(node, ast.ImportFrom):
            names = [node.module or ""]
        if any(name.partition(".")[0] == HUGGINGFACE for name in names):
            return True
    return False


def may_load_model(script: Path) -> bool:
    """Whether it defines or imports model_fn or pre_model_fn, or imports all of a module."""
    nodes = ast.walk(_parse(script))
    names = {getattr(node, key, None) for node in nodes for key in ("name", "asname", "id")}
    return not names.isdisjoint(("model_fn", "pre_model_fn", "*"))


def _parse(script: Path) -> ast.Module:
    try:
        return ast.parse(script.read_bytes())
    except (OSError, SyntaxError, ValueError):  # Such as a compiled module, which may do anything.
        return ast.parse("from anything import *")
