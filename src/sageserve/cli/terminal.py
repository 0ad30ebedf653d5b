"""Output. Results go to stdout and all else to stderr; a pipe gets plain, unwrapped lines."""

import contextlib
import json
from collections.abc import Callable, Iterator
from typing import Any

import click
from rich import progress
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text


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
    with out.capture() as capture:
        out.print(table)
    click.echo("\n".join(line.rstrip() for line in capture.get().splitlines()), color=True)


def table(*columns: str | Column, header: bool = True) -> Table:
    return Table(*columns, box=None, pad_edge=False, show_header=header)


def show_warning(message: str, console: Console = err) -> None:
    console.print(Text.assemble(("Warning: ", "bold yellow"), message))


def show_error(message: str, details: str = "", console: Console = err) -> None:
    if details.split() == message.split():  # The log had it twice, once with its line breaks.
        message = details
    elif details:
        console.print(details.rstrip(), style="dim", soft_wrap=True)
    console.print(Text.assemble(("Error: ", "bold red"), message))


def show_log_line(line: str) -> None:
    err.print(line.rstrip("\n"), style="dim", soft_wrap=True)


def printable(text: str, most: int | None = None) -> str:
    """Text from a user's data as one line that cannot steer a terminal, cut to a length."""
    shown = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text[:most])
    return shown + ("..." if most and len(text) > most else "")


def size(count: float) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= scale:
            return f"{count / scale:.1f} {unit}"
    return f"{count:.0f} B"


def duration(seconds: float) -> str:
    return f"{seconds * 1000:.1f} ms" if seconds < 1 else f"{seconds:.1f} s"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def live(*columns: progress.ProgressColumn) -> progress.Progress:
    """A line that shows work going on, and vanishes afterwards."""
    return progress.Progress(
        progress.SpinnerColumn(),
        progress.TextColumn("{task.description}", markup=False),
        *columns,
        console=err,
        transient=True,
        disable=not err.is_terminal,
    )


@contextlib.contextmanager
def spinner(label: str) -> Iterator[None]:
    with live(progress.TimeElapsedColumn()) as line:
        line.add_task(label, total=None)
        yield


@contextlib.contextmanager
def byte_bar(label: str) -> Iterator[Callable[[int, int | None], None]]:
    """Yields a function that takes the bytes done, and their total if it is known."""
    with live(
        progress.BarColumn(), progress.DownloadColumn(), progress.TransferSpeedColumn()
    ) as line:
        task = line.add_task(label, total=None)
        yield lambda done, total: line.update(task, completed=done, total=total)
