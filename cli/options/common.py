"""Flags that several commands share, and the one parser of sizes."""

import functools
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from normfold.runtime.base.devices import DEVICES

PATH = click.Path(path_type=Path)
FRACTION = click.FloatRange(0, 1, max_open=True)

Decorator = Callable[[Callable[..., None]], Callable[..., None]]

_SIZE = r"0*[1-9][0-9]{0,17}"


def option_group(
    *options: Callable[[Any], Any], gather: Callable[[dict[str, Any]], None] | None = None
) -> Decorator:
    """One decorator for several options. `gather` edits the flags before the command gets them."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(command)
        def gathered(**flags: Any) -> None:
            if gather is not None:
                gather(flags)
            command(**flags)

        return functools.reduce(lambda inner, option: option(inner), reversed(options), gathered)

    return decorate


def parse_sizes(text: str, example: str, ranged: bool = False) -> tuple[str, list[list[int]]]:
    """The name in `[NAME=]SIZES`, and each size's numbers: one or, if `ranged`, up to three."""
    name, _, sizes = text.rpartition("=")
    parts = [part.strip() for part in re.split("[,xX×]", sizes.strip("[]() "))]
    pattern = rf"{_SIZE}(\.\.{_SIZE}){{0,2}}" if ranged else _SIZE
    if not all(re.fullmatch(pattern, part) for part in parts):
        raise click.BadParameter(f"'{text}' is not a shape, such as {example}.")
    return name, [list(map(int, part.split(".."))) for part in parts]


def parse_shape(text: str) -> tuple[str, tuple[int, ...]]:
    name, sizes = parse_sizes(text, "1,3,224,224 or x=1,80")
    return name, tuple(size for [size] in sizes)


def _once_each(context: click.Context, option: click.Parameter, pairs: Any) -> dict[str, Any]:
    if len(named := dict(pairs)) < len(pairs):
        raise click.BadParameter("give it once for each name, as NAME=VALUE.")
    return named


def _name_and_text(text: str) -> tuple[str, str]:
    name, sign, value = text.partition("=")
    if not (name and sign):
        raise click.BadParameter(f"'{text}' is not a name, then =, then a value.")
    return name, value


def named_option(
    *names: str, type: Callable[[str], Any] = _name_and_text, **facts: Any
) -> Decorator:
    """A repeated `NAME=VALUE` option, which the command gets as a dict."""
    return click.option(*names, type=type, multiple=True, callback=_once_each, **facts)


def shape_option(purpose: str) -> Decorator:
    return named_option(
        "--shape",
        type=parse_shape,
        metavar="[NAME=]1,3,H,W",
        help=purpose,
    )


device_option = click.option(
    "--device",
    type=click.Choice(DEVICES),
    default="auto",
    show_default=True,
    help="Where to run; ane is the Neural Engine. A named device is used or refused.",
)


def _tolerance(text: str) -> tuple[str, float]:
    name, _, number = text.rpartition("=")
    return name, float(number)


verdict_options = option_group(
    named_option(
        "--tolerance",
        type=_tolerance,
        metavar="[OUTPUT=]X",
        help="The limit on one output's error, or on all.  [default: 1e-4; 2e-2 in float16]",
    ),
    click.option("--strict", is_flag=True, help="Exit 1 also where a question is unproved."),
)
