"""The hooks that a script may define, and what its source says about them without being run."""

import ast
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from sageserve.text import to_text

# Each hook's name and standard parameters.
HOOKS = {
    "pre_model_fn": ("model_dir",),
    "model_fn": ("model_dir",),
    "model_warmup_fn": ("model_dir", "model"),
    "input_fn": ("body", "content_type"),
    "predict_fn": ("data", "model"),
    "batch_predict_fn": ("inputs", "model"),
    "output_fn": ("prediction", "accept"),
    "transform_fn": ("model", "body", "content_type", "accept"),
    "stream_fn": ("messages", "model"),
}
HUGGINGFACE = "sagemaker_huggingface_inference_toolkit"

_MENTION = re.compile(rf"\b(?:{'|'.join(HOOKS)})\b")
_DEFINITION = re.compile(r"^(?:async +)?def +(\w+)", re.MULTILINE)
_MAIN_GUARDS = ("__name__ == '__main__'", "'__main__' == __name__")


def parse(file: Path) -> ast.Module | None:
    """Return a file's syntax tree, or None if the file is unreadable, compiled or broken."""
    try:
        return ast.parse(file.read_bytes())
    except (OSError, SyntaxError, ValueError, RecursionError):
        return None


def mentions_hook(file: Path) -> bool:
    """Return whether a hook's name appears anywhere in a file, even in a comment."""
    return file.is_file() and _MENTION.search(_text(file)) is not None


def defined_hooks(file: Path) -> list[str]:
    """List the hooks that a file defines or imports at its top level."""
    if not mentions_hook(file):
        return []
    if module := parse(file):
        names = list(_function_names(module.body))
    else:  # A script with a syntax error was still meant as the script.
        names = _DEFINITION.findall(_text(file))
    return [name for name in dict.fromkeys(names) if name in HOOKS]


def is_blank(file: Path) -> bool:
    """Return whether a file holds nothing but comments."""
    return all(line.lstrip()[:1] in ("", "#") for line in _text(file).splitlines())


def needs_huggingface(script: Path) -> bool:
    """Return whether a script imports AWS's Hugging Face toolkit unconditionally."""
    module = parse(script)
    imported = []
    for node in module.body if module else []:
        if isinstance(node, ast.Import):
            imported += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            imported.append(node.module or "")
    return any(name.partition(".")[0] == HUGGINGFACE for name in imported)


def may_load_model(script: Path) -> bool:
    """Return whether a script defines or imports model_fn or pre_model_fn, or imports `*`."""
    module = parse(script)
    if module is None:  # A compiled module, for one, may define anything.
        return True
    nodes = ast.walk(module)
    names = {getattr(node, key, None) for node in nodes for key in ("name", "asname", "id")}
    return not names.isdisjoint(("model_fn", "pre_model_fn", "*"))


def _text(file: Path) -> str:
    return to_text(file.read_bytes(), errors="replace")


def _function_names(statements: Iterable[ast.AST]) -> Iterator[str]:
    """Yield the names that these statements may bind to a function on import."""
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
