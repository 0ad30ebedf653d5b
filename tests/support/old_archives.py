"""Archives that earlier versions have packaged. Their script answers "format 1" to anything."""

from pathlib import Path

_FIXTURES = Path(__file__).parents[1] / "fixtures"

# By the commit whose `package_mar` wrote each.
OLD_ARCHIVES = {
    "5d57631": _FIXTURES / "format-1.mar",
    "04773c8": _FIXTURES / "format-1-04773c8.mar",
}
