"""Find imports that may work on this machine, but that nothing would install in the container."""

import ast
import contextlib
import sys
from collections.abc import Iterable, Iterator, Sequence
from importlib import metadata
from importlib.machinery import PathFinder
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from sageserve.models.requirements.reader import read_requirements
from sageserve.models.requirements.satisfied import with_dependencies
from sageserve.models.source import HUGGINGFACE, parse

_PRESENT = {"sageserve", HUGGINGFACE, "sagemaker_pytorch_serving_container", "pip", "setuptools"}
_NEVER_SERVED = ("TYPE_CHECKING", "typing.TYPE_CHECKING", "__name__ == '__main__'")
_IMPORT_ERRORS = ("ImportError", "ModuleNotFoundError")


def undeclared(
    script: Path,
    folders: Sequence[Path],
    requirements: Path | None,
    python: Path | None,
    in_image: Sequence[str] = (),
) -> Iterator[tuple[Path, str, str | None]]:
    """Yield each undeclared import's file and module, and its package if that is installed here.

    `python` is the environment that the requirements went into, if pip had anything to do.
    `in_image` names packages or modules that the user's image holds.
    """
    third_party = _third_party_imports(script, folders)
    if not third_party.keys() - {"torch", "numpy"}:
        return  # Reading every package's metadata takes a while.
    lines = read_requirements(requirements, {}).all_lines() if requirements else ()
    named = [line.requirement for line in lines if line.requirement]
    provided = set(map(canonicalize_name, in_image))
    for need in (Requirement("sageserve"), *map(Requirement, in_image), *named):
        with contextlib.suppress(ValueError):  # Odd metadata is left for pip to judge.
            closure = with_dependencies([need], sys.path)
            provided.update(canonicalize_name(each.name) for each, _ in closure)
    sites = [str(site) for site in python.parents[1].glob("lib/*/site-packages")] if python else []
    packages = metadata.packages_distributions()
    for module, file in sorted(third_party.items()):
        candidates = {canonicalize_name(name) for name in (module, *packages.get(module, ()))}
        if provided.isdisjoint(candidates) and not PathFinder.find_spec(module, sites):
            yield file, module, packages.get(module, [None])[0]


def _third_party_imports(script: Path, folders: Sequence[Path]) -> dict[str, Path]:
    """Map each third-party module that the script needs to the first file that imports it.

    Only the modules that the script reaches are read, so that training code does not count.
    """
    third_party: dict[str, Path] = {}
    files = [script]
    for file in files:
        if (tree := parse(file)) is None:
            continue  # The load will report this file if it matters.
        for level, name in _imports(tree):
            parts = name.split(".")
            search_path = file.parents[level - 1 : level] if level else folders
            files += [own for own in _module_files(parts, search_path) if own not in files]
            is_known = parts[0] in sys.stdlib_module_names or parts[0] in _PRESENT
            if not (level or is_known or PathFinder.find_spec(parts[0], list(map(str, folders)))):
                third_party.setdefault(parts[0], file)
    return third_party


def _module_files(parts: list[str], folders: Sequence[Path]) -> Iterator[Path]:
    """Yield the files in these folders that importing a dotted name would run."""
    for path in folders:
        for part in parts:
            path /= part
            yield from filter(Path.is_file, (path.with_suffix(".py"), path / "__init__.py"))


def _imports(node: ast.AST) -> Iterator[tuple[int, str]]:
    """Yield the level and the dotted name of each import that serving may need."""
    children: Iterable[ast.AST] = ast.iter_child_nodes(node)
    if isinstance(node, ast.Import):
        yield from ((0, alias.name) for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        prefix = f"{node.module}." if node.module else ""
        yield from ((node.level, prefix + alias.name) for alias in node.names)
    elif isinstance(node, ast.If) and ast.unparse(node.test) in _NEVER_SERVED:
        children = node.orelse
    elif isinstance(node, ast.Try):
        caught = " ".join(ast.unparse(each.type) for each in node.handlers if each.type)
        if any(name in caught for name in _IMPORT_ERRORS):
            children = ()  # The imports in this block are optional.
    for child in children:
        yield from _imports(child)
