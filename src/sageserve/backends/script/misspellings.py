"""Finding the functions of a script that are named almost like a hook."""

import ast
import difflib
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from types import ModuleType

from sageserve.models.source import parse

# The ways to write or mistype `_fn`. Endings such as `_df` and `_nn` mean other things.
_FN_SUFFIX = re.compile(r"(_f|_nf|_fm|_?(fn|fnn|fnc|fun|func|funct|function))s?_*$")
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


def nearest_hook(name: str, hooks: Collection[str]) -> str | None:
    """Return the hook that a name resembles, with or without `_fn`."""
    spelling = _FN_SUFFIX.sub("_fn", name.lower())
    return next(iter(difflib.get_close_matches(spelling, hooks, n=1, cutoff=0.82)), None)


def is_misspelling(name: str, hook: str) -> bool:
    """Whether a name ends like `_fn`, and differs from the hook by a slip and not by a word."""
    stem, has_suffix = _FN_SUFFIX.subn("", name.lower())
    matcher = difflib.SequenceMatcher(a=stem.rstrip("_"), b=hook.removesuffix("_fn"))
    return bool(has_suffix) and matcher.ratio() >= 0.8


def is_unused(name: str, script: ModuleType) -> bool:
    """Whether the script defines a name to which neither it nor a module beside it refers.

    A script without readable source may do anything, so its names count as used.
    """
    file = Path(getattr(script, "__file__", None) or "")
    if not any(_defines(node, name) for node in ast.walk(_parse(file))):
        return False
    modules = map(_parse, {file, *file.parent.glob("*.py")})
    return not any(name in _references(module, name) for module in modules)


def _defines(node: ast.AST, name: str) -> bool:
    if isinstance(node, ast.Name):
        return node.id == name and isinstance(node.ctx, ast.Store)
    return isinstance(node, _FUNCTIONS) and node.name == name


def _references(module: ast.Module, skipped_function: str) -> Iterator[object]:
    """Yield the names that a module reads or imports, and its strings, which `getattr` may get."""
    nodes: list[ast.AST] = [module]
    while nodes:
        match node := nodes.pop():
            case ast.Name(id=name, ctx=ast.Load()) | ast.Attribute(attr=name):
                yield name
            case ast.alias():
                yield from (node.name, node.asname)
            case ast.Constant():
                yield node.value
        if not _defines(node, skipped_function):  # A function often logs its own name.
            nodes += ast.iter_child_nodes(node)


def _parse(file: Path) -> ast.Module:
    return parse(file) or ast.parse("")
