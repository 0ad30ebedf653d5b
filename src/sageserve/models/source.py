"""What a Python file's source says about its hooks, without running any of it."""

import ast
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

_HOOK_NAME = (
    r"(?:pre_model|model|model_warmup|input|predict|batch_predict|output|transform|stream)_fn"
)
_MENTION = re.compile(rf"\b{_HOOK_NAME}\b".encode())
_DEFINITION = re.compile(rf"^(?:async +)?def +({_HOOK_NAME})\b", re.MULTILINE)
_MAIN_GUARDS = ("__name__ == '__main__'", "'__main__' == __name__")


def mentions_hook(file: Path) -> bool:
    return file.is_file() and _MENTION.search(file.read_bytes()) is not None


def defined_hooks(file: Path) -> list[str]:
    """The hooks that a file defines or imports at its top level."""
    if not mentions_hook(file):
        return []
    source = file.read_bytes()
    try:
        names = list(_function_names(ast.parse(source).body))
    except (SyntaxError, ValueError, RecursionError):  # A broken script was still meant as one.
        names = _DEFINITION.findall(source.decode("utf-8-sig", errors="replace"))
    return [name for name in dict.fromkeys(names) if re.fullmatch(_HOOK_NAME, name)]


def is_blank(file: Path) -> bool:
    """Whether a file holds nothing but comments."""
    lines = file.read_text("utf-8-sig", errors="replace").splitlines()
    return all(line.lstrip()[:1] in ("", "#") for line in lines)


def _function_names(statements: Iterable[ast.AST]) -> Iterator[str]:
    """The names that these statements may bind to a function when their module is imported."""
    for node in statements:
        match node:
            case ast.FunctionDef() | ast.AsyncFunctionDef():
                yield node.name
            case ast.ImportFrom():
                yield from (alias.asname or alias.name for alias in node.names)
            # Other values do not count, since `model_fn = "model.pt"` is short for a file name.
            case ast.Assign(value=ast.Lambda() | ast.Name() | ast.Attribute() | ast.Call()):
                yield from (target.id for target in node.targets if isinstance(target, ast.Name))
            case ast.If() if ast.unparse(node.test) in _MAIN_GUARDS:
                yield from _function_names(node.orelse)
            case ast.If() | ast.Try() | ast.ExceptHandler() | ast.With():
                yield from _function_names(ast.iter_child_nodes(node))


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
