"""Tell from the installed packages' metadata whether pip has anything to do."""

from collections.abc import Iterable, Iterator
from importlib.metadata import Distribution

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from sageserve.models.requirements.reader import RequirementsFile


def is_satisfied(wanted: RequirementsFile, path: list[str]) -> bool:
    """Return whether the packages on `path` meet every line. Unusual lines are left to pip."""
    lines = [line for line in wanted.all_lines() if not line.is_option]
    needs = [line.requirement for line in lines if line.requirement]
    try:
        return len(needs) == len(lines) and all(
            package and not need.url and need.specifier.contains(package.version, prereleases=True)
            for need, package in with_dependencies(_applying(needs), path)
        )
    except (ValueError, KeyError):  # Metadata or a marker that only pip can judge.
        return False


def with_dependencies(
    needs: list[Requirement], path: list[str]
) -> Iterator[tuple[Requirement, Distribution | None]]:
    """Yield these requirements and their dependencies, each with its package on `path`, if any."""
    seen = set()
    while needs:
        need = needs.pop()
        name = canonicalize_name(need.name)
        package = next(iter(Distribution.discover(name=name, path=path)), None)
        yield need, package
        for extra in ("", *need.extras):
            if package and (name, extra) not in seen:
                seen.add((name, extra))
                needs += _applying(map(Requirement, package.requires or ()), extra)


def _applying(requirements: Iterable[Requirement], extra: str = "") -> list[Requirement]:
    """Select the requirements whose markers hold here."""
    return [r for r in requirements if r.marker is None or r.marker.evaluate({"extra": extra})]
