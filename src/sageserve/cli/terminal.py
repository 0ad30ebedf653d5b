"""Terminal output. Results go to stdout and all else to stderr. Pipes get unwrapped lines."""

import contextlib
import functools
import json
import time
from collections.abc import Callable, Iterator
from typing import Any

import click
from rich import progress
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from sageserve.errors import SageserveError

ProgressLine = contextlib.AbstractContextManager[Callable[..., None]]


class CommandError(SageserveError):
    """A failure that a command passes on, with the exit code and the details of its cause."""

    def __init__(self, message: str, exit_code: int, details: str = "") -> None:
        super().__init__(message, details)
        self.exit_code = exit_code


def _console(stderr: bool) -> Console:
    # Paths and users' messages are full of brackets, so nothing is read as markup.
    console = Console(stderr=stderr, markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 100_000
    return console


out = _console(stderr=False)
err = _console(stderr=True)


def show_json(value: Any) -> None:
    click.echo(json.dumps(value, indent=2, default=str))


def show_table(table: Table) -> None:
    """Print a table without the spaces that pad its lines."""
    with out.capture() as capture:
        out.print(table)
    click.echo("\n".join(line.rstrip() for line in capture.get().splitlines()), color=True)


def table(*columns: str | Column, header: bool = True) -> Table:
    return Table(*columns, box=None, pad_edge=False, show_header=header)


def show_warning(message: str, console: Console = err) -> None:
    console.print(Text.assemble(("Warning: ", "bold yellow"), message))


def show_error(message: str, details: str = "", console: Console = err) -> None:
    if details.split() == message.split():  # Show it once, with the log's line breaks.
        message = details
    elif details:
        console.print(details.rstrip(), style="dim", soft_wrap=True)
    console.print(Text.assemble(("Error: ", "bold red"), message))


def show_log_line(line: str) -> None:
    err.print(line.rstrip("\n"), style="dim", soft_wrap=True)


def printable(text: str, max_length: int | None = None) -> str:
    """Make untrusted text safe to print, by escaping control characters and line breaks."""
    shown = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text[:max_length])
    return f"{shown}..." if max_length and len(text) > max_length else shown


def size(count: float) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= scale:
            return f"{count / scale:.1f} {unit}"
    return f"{count:.0f} B"


def duration(seconds: float) -> str:
    return f"{seconds * 1000:.1f} ms" if seconds < 1 else f"{seconds:.1f} s"


def counted(number: int, noun: str) -> str:
    """Format a number with its noun, as in "1 file" or "1,200 files"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


@contextlib.contextmanager
def _progress_line(
    label: str, total: float | None, *columns: progress.ProgressColumn, refreshes: float = 10
) -> Iterator[Callable[..., None]]:
    """Show a line that vanishes afterwards, and not in a pipe. Yields rich's `update` for it."""
    with progress.Progress(
        progress.SpinnerColumn(),
        progress.TextColumn("{task.description}", markup=False),
        *columns,
        console=err,
        transient=True,
        refresh_per_second=refreshes,
        disable=not err.is_terminal,
    ) as line:
        yield functools.partial(line.update, line.add_task(label, total=total))


def spinner(label: str) -> ProgressLine:
    return _progress_line(label, None, progress.TimeElapsedColumn())


def progress_bar(label: str, total: float | None, refreshes: float = 10) -> ProgressLine:
    columns = progress.BarColumn(20), progress.TimeElapsedColumn()
    return _progress_line(label, total, *columns, refreshes=refreshes)


@contextlib.contextmanager
def steps(seconds: float | None = None) -> Iterator[Callable[[str], None]]:
    """Yield a function that announces each step of a long measurement, within so many seconds.

    A terminal shows only the present step, and a pipe gets a line for each.
    """
    began = time.monotonic()
    # The bar is redrawn rarely, because drawing takes time from the load generator.
    with progress_bar("", seconds, refreshes=2) as update:

        def announce(step: str) -> None:
            update(description=step, completed=time.monotonic() - began)
            if not err.is_terminal:
                err.print(step)

        yield announce


def byte_bar(label: str, total: int | None = None) -> ProgressLine:
    columns = progress.BarColumn(), progress.DownloadColumn(), progress.TransferSpeedColumn()
    return _progress_line(label, total, *columns)
