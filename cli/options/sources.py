"""The flags of `convert` for checkpoints and PyTorch models."""

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from normfold.converter.sources.options import ImportOptions

_OPTIONS = (
    click.option("--layer", metavar="NAME", help="Write this one norm of a checkpoint."),
    click.option(
        "--neuron",
        metavar="NAME[:a=X,...]",
        help="The neuron after that norm, such as relu or relun:a=0,b=6.  [default: none]",
    ),
    click.option(
        "--epsilon",
        type=float,
        help="That norm's epsilon.  [default: the file's, else its framework's]",
    ),
    click.option(
        "--axis",
        type=int,
        help="The axis of --shape with its channels.  [default: the file's, else 1 or the last]",
    ),
    click.option(
        "--weights",
        type=click.Path(path_type=Path),
        help="A checkpoint whose weights replace those in the model.",
    ),
    click.option(
        "--partial",
        is_flag=True,
        help="Let the layers that --weights lacks keep their old weights.",
    ),
    click.option("--trust", is_flag=True, help="Load a .pt2 file, although that can run its code."),
)


def import_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the flags to a command, which receives `importing: ImportOptions`."""

    @functools.wraps(command)
    def gathered(**arguments: Any) -> None:
        names = [field.name for field in dataclasses.fields(ImportOptions)]
        flags = {name: arguments.pop(name) for name in names if name in arguments}
        command(importing=ImportOptions(**flags), **arguments)

    for option in reversed(_OPTIONS):
        gathered = option(gathered)
    return gathered
