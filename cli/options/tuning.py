"""The flags, and the way of ending, that `adapt` and `train` share."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import click

from normfold.cli.commands.convert import show_conversion
from normfold.cli.options.common import PATH, shape_option
from normfold.cli.options.samples import sample_options
from normfold.cli.show.terminal import emit_json, json_option, printable

FRACTION = click.FloatRange(0, 1, max_open=True)

_OPTIONS: tuple[Callable[[Any], Any], ...] = (
    click.argument("source", metavar="MODEL", type=PATH),
    click.option(
        "-o",
        "--output",
        "outputs",
        type=PATH,
        multiple=True,
        required=True,
        help="An .onnx file or an .mlpackage to write. May be repeated.",
    ),
    sample_options,
    click.option("--batch-size", type=click.IntRange(1), default=64, show_default=True),
    click.option(
        "--seed", type=click.IntRange(0), default=0, help="Decides the order of the samples."
    ),
    shape_option("Fix an input's sizes in the saved model."),
    click.option(
        "--precision",
        type=click.Choice(["fp32", "fp16"]),
        help="[default: fp16 for Core ML, the source's for ONNX]",
    ),
    click.option("--keep-norms", is_flag=True, help="Do not fold Core ML output. ONNX never is."),
    click.option("--no-check", is_flag=True, help="Do not check the saved file."),
    json_option,
)


def tuning_options(command: Callable[..., None]) -> Callable[..., None]:
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


def python_arguments(flags: dict[str, Any]) -> dict[str, Any]:
    if flags["inputs"] is None:
        raise click.UsageError("Missing option '--inputs'.")
    renamed = {"shape": flags.pop("shapes"), "check": not flags.pop("no_check")}
    return flags | renamed


@contextmanager
def parity_exit(as_json: bool) -> Iterator[None]:
    """Show a failed check of the saved file, and exit as `convert` does."""
    from normfold.converter.pipeline.reports import ParityError

    try:
        yield
    except ParityError as error:
        if as_json:
            emit_json({"conversion": error.report})
        else:
            show_conversion(error.report)
        click.echo(printable(str(error)), err=True)
        raise SystemExit(1) from error
