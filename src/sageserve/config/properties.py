"""Java's `.properties` format, read and written as `java.util.Properties` does."""

import re
from collections.abc import Iterator, Mapping

_BLANKS = " \t\f"
_ENTRY = re.compile(r"((?:\\.|[^\\=: \t\f])*)[ \t\f]*[=:]?[ \t\f]*(.*)", re.DOTALL)
_CONTROLS = {"t": "\t", "n": "\n", "r": "\r", "f": "\f"}


def loads(text: str) -> dict[str, str]:
    """Parse a file's text. Raises ValueError for a broken `\\u` escape."""
    entries = (_ENTRY.match(line) for line in _logical_lines(text))
    return {_unescape(entry[1]): _unescape(entry[2]) for entry in entries if entry}


def dumps(properties: Mapping[str, object]) -> str:
    """Write pure ASCII, in which no key or value can turn into syntax."""
    return "".join(
        f"{_escape(key, '[ =:#!]')}={_escape(str(value), '^ ')}\n"
        for key, value in properties.items()
    )


def _logical_lines(text: str) -> Iterator[str]:
    """Yield the lines that are not comments, joined where they end with a backslash."""
    parts: list[str] = []
    for line in [*re.split(r"\r\n|\r|\n", text), ""]:
        line = line.lstrip(_BLANKS)
        if not parts and (not line or line[0] in "#!"):
            continue
        backslashes = len(line) - len(line.rstrip("\\"))
        if backslashes % 2:
            parts.append(line[:-1])
        else:
            yield "".join([*parts, line])
            parts = []


def _unescape(text: str) -> str:
    def replace(match: re.Match[str]) -> str:
        escape = match[1]
        if escape == "u":
            raise ValueError(r"\u must be followed by four hexadecimal digits")
        return chr(int(escape[1:], 16)) if len(escape) == 5 else _CONTROLS.get(escape, escape)

    units = re.sub(r"\\(u[0-9a-fA-F]{4}|.)", replace, text, flags=re.DOTALL)
    # The round trip joins surrogate pairs.
    return units.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")


def _escape(text: str, special: str) -> str:
    """Put a backslash before what matches `special`, and write the unprintable as UTF-16 units."""

    def as_units(match: re.Match[str]) -> str:
        units = match[0].encode("utf-16-be", "surrogatepass").hex(" ", 2)
        return "".join(f"\\u{unit}" for unit in units.split())

    return re.sub(r"[^ -~]", as_units, re.sub(rf"\\|{special}", r"\\\g<0>", text))
