"""`normfold convert`"""

from pathlib import Path
from typing import Any

import click

from normfold.cli.options.common import PATH
from normfold.cli.options.outputs import output_options
from normfold.cli.options.sources import import_options
from normfold.cli.show.conversion import parity_exit, show_conversion
from normfold.cli.show.terminal import emit_json, progress, warn


@click.command("convert")
@click.argument("source", type=PATH)
@output_options
@import_options
def command(source: Path, outputs: tuple[Path, ...], as_json: bool, **flags: Any) -> None:
    """Fold a model's norms; write and check ONNX, Core ML or Core AI.

    SOURCE is an .onnx, .mlpackage, .mlmodel or .pt2 file, a classifier from a hub as
    hf://OWNER/NAME or its folder, or a checkpoint with --layer.
    """
    from normfold.converter.jobs.convert import convert

    with parity_exit(as_json, key=None), progress("Converting") as advance:
        report = convert(source, *outputs, progress=advance, **flags)
    if as_json:
        emit_json(report)
    else:
        show_conversion(report)
    for warning in report.warnings:
        warn(warning)
