"""Flags that several commands share."""

import re
from collections.abc import Callable
from pathlib import Path

import click

PATH = click.Path(path_type=Path)


def _shapes(
    context: click.Context, option: click.Parameter, texts: tuple[str, ...]
) -> dict[str, tuple[int, ...]]:
    shapes = {}
    for text in texts:
        name, _, sizes = text.rpartition("=")
        parts = re.split(r"\s*[,x×]\s*", sizes.strip("[]() "))
        if not all(re.fullmatch(r"0*[1-9][0-9]{0,17}", part) for part in parts):
            raise click.BadParameter(f"'{text}' is not a shape, such as 1,3,224,224 or x=1,80.")
        if name in shapes:
            raise click.BadParameter("one input has two shapes; write NAME=1,3,224,224 for each.")
        shapes[name] = tuple(map(int, parts))
    return shapes


def shape_option(purpose: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    return click.option(
        "--shape", "shapes", multiple=True, callback=_shapes, metavar="[NAME=]1,3,H,W", help=purpose
    )


device_option = click.option(
    "--device",
    type=click.Choice(["auto", "cpu", "gpu", "ane", "cuda"]),
    default="auto",
    show_default=True,
    help="Where to run; ane is the Neural Engine. A named device is used or refused.",
)
