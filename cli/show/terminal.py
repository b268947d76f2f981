"""What all commands print with. Results go to stdout; progress and warnings go to stderr."""

import dataclasses
import json
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import click

json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")


def plain(data: Any) -> Any:
    """The data in JSON's own types. JSON has no NaN or infinity: they become null."""
    if dataclasses.is_dataclass(data):
        names = [field.name for field in dataclasses.fields(data) if field.name[0] != "_"]
        return {name: plain(getattr(data, name)) for name in names}
    if isinstance(data, Mapping):
        return {str(key): plain(item) for key, item in data.items()}
    if isinstance(data, list | tuple):
        return [plain(item) for item in data]
    if hasattr(data, "tolist"):
        return plain(data.tolist())
    if isinstance(data, float):
        return data if math.isfinite(data) else None
    if isinstance(data, os.PathLike):
        return os.fspath(data)
    return data if data is None or isinstance(data, int | str) else str(data)


def emit_json(data: Any) -> None:
    click.echo(json.dumps(plain(data), indent=2))


def printable(text: str) -> str:
    """Names from a model may hold control characters, which a terminal would obey."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def say(text: str = "") -> None:
    click.echo(printable(text))


def warn(text: str) -> None:
    click.echo(printable(f"Warning: {text}"), err=True)


def table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Aligned columns, never cut or wrapped, so that names can be copied and searched for."""
    cells = [[printable(str(cell)).replace("\n", " ") for cell in row] for row in (headers, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        click.echo("  " + "  ".join(map(str.ljust, row, widths)).rstrip())


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + (
        "" if number == 1 else "es" if noun.endswith(("nch", "tch", "s")) else "s"
    )


def file_size(size: int) -> str:
    from rich.filesize import decimal

    return decimal(size)


@contextmanager
def progress(label: str) -> Iterator[Callable[..., None]]:
    """A bar on stderr, if that is a terminal. Call what it yields with (done, total[, label])."""
    from rich import progress as bars
    from rich.console import Console

    console = Console(stderr=True)
    columns = (
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.MofNCompleteColumn(),
        bars.TimeRemainingColumn(),
    )
    with bars.Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task(printable(label), total=None)
        yield lambda done, total, text=label: bar.update(
            task, completed=done, total=total, description=printable(text)
        )
