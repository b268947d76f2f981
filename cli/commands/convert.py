"""`normfold convert`"""

import dataclasses
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from normfold.cli.options.common import PATH, shape_option
from normfold.cli.options.interface import coreml_options
from normfold.cli.options.samples import sample_options
from normfold.cli.options.sources import import_options
from normfold.cli.show.parity import headline, show_parity
from normfold.cli.show.terminal import count, emit_json, file_size, json_option, progress, say, warn

if TYPE_CHECKING:
    from normfold.converter.pipeline.reports import ConversionReport, OutputReport
    from normfold.converter.sources.options import ImportOptions

_FORMATS = {"onnx": "ONNX", "coreml": "Core ML"}
_PRECISIONS = {"fp16": "float16", "fp32": "float32", "fp64": "float64"}
_MOST_LINES = 6


@click.command("convert")
@click.argument("source", type=PATH)
@click.option(
    "-o",
    "--output",
    "outputs",
    type=PATH,
    multiple=True,
    required=True,
    help="An .onnx file or an .mlpackage to write. May be repeated.",
)
@shape_option("Fix an input's sizes.")
@click.option(
    "--precision",
    type=click.Choice(["fp32", "fp16"]),
    help="[default: fp16 for Core ML, the source's for ONNX]",
)
@click.option("--keep-norms", is_flag=True, help="Do not fold.")
@click.option("--no-check", is_flag=True, help="Do not compare the saved file with the source.")
@sample_options
@coreml_options
@import_options
@json_option
def command(
    source: Path,
    outputs: tuple[Path, ...],
    shapes: dict[str, tuple[int, ...]],
    no_check: bool,
    importing: "ImportOptions",
    as_json: bool,
    **settings: Any,
) -> None:
    """Fold a model's norms; write and check ONNX or Core ML.

    SOURCE is an .onnx, .mlpackage, .mlmodel or .pt2 file, or a checkpoint with --layer.
    """
    from normfold.converter.jobs.convert import convert
    from normfold.converter.pipeline.reports import ParityError

    settings |= {f.name: getattr(importing, f.name) for f in dataclasses.fields(importing)}
    try:
        with progress("Converting") as advance:
            report = convert(
                source, *outputs, shape=shapes, check=not no_check, progress=advance, **settings
            )
    except ParityError as error:
        report = error.report
    if as_json:
        emit_json(report)
    else:
        show_conversion(report)
    for warning in report.warnings:
        warn(warning)
    if not report.written:
        click.echo("The check failed, so nothing was written.", err=True)
        raise SystemExit(1)


def show_conversion(report: "ConversionReport") -> None:
    for note in report.notes:
        say(f"Note: {note}")
    for output in report.outputs:
        kind = f"{_FORMATS[output.format]}, {_PRECISIONS[output.precision]}"
        verb = "Wrote" if report.written else "Did not write"
        say(f"{verb} {output.path} ({kind}, {file_size(output.size)})")
        _show_changes(output)
        if (parity := output.parity) is None:
            say("  Parity: not checked")
        else:
            excused = report.written and not parity.passed
            verdict = headline(parity).replace("FAILED", "missed") if excused else None
            show_parity(parity, "  ", verdict)


def _show_changes(output: "OutputReport") -> None:
    kept = Counter(norm.reason for norm in output.norms if not norm.folded)
    merged = f"; {count(output.merged_branches, 'branch')} merged" if output.merged_branches else ""
    say(f"  Norms: {len(output.norms) - kept.total()} of {len(output.norms)} folded{merged}")
    _show_some([f"{number} kept: {reason}" for reason, number in kept.most_common()])
    if output.repairs:
        say(f"  Float16: {count(len(output.repairs), 'repair')}")
        _show_some([f"{r.node}: {r.detail.rstrip('.')}; cost: {r.cost}" for r in output.repairs])
    if output.float32_ops:
        say(f"  {count(len(output.float32_ops), 'op')} left in float32, off the Neural Engine")


def _show_some(lines: list[str]) -> None:
    for line in lines[:_MOST_LINES]:
        say(f"    {line}")
    if len(lines) > _MOST_LINES:
        say(f"    and {len(lines) - _MOST_LINES} more, which --json lists")
