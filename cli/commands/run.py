"""`normfold run`"""

from pathlib import Path
from typing import Any

import click

from normfold.cli.options.common import PATH, device_option
from normfold.cli.options.samples import sample_options
from normfold.cli.show.detections import show_detections
from normfold.cli.show.terminal import count, emit_json, json_option, progress, say

_MOST_SAMPLES = 10


@click.command("run")
@click.argument("model", type=PATH)
@sample_options
@click.option(
    "-o",
    "--output",
    type=PATH,
    help="Save the outputs, by name, in this .npz file, or draw the detections in this .png file.",
)
@click.option("--classes", type=PATH, help="A file of class names, one a line.")
@click.option(
    "--top", type=click.IntRange(0), default=3, show_default=True, help="Classes to show a sample."
)
@click.option(
    "--iou-threshold",
    type=float,
    metavar="X",
    help="The most that a detector's boxes may overlap.  [default: the model's]",
)
@click.option(
    "--confidence-threshold",
    type=float,
    metavar="X",
    help="The least score of a detector's boxes.  [default: the model's]",
)
@device_option
@json_option
def command(model: Path, as_json: bool, **flags: Any) -> None:
    """Run a saved model on any number of samples."""
    from normfold.converter.jobs.run import run
    from normfold.runtime.graph.interface import format_shape

    if flags["inputs"] is None:
        raise click.MissingParameter(param_hint="'--inputs'", param_type="option")
    with progress("Running") as advance:
        report = run(model, ranked=None if as_json else _MOST_SAMPLES, progress=advance, **flags)
    if as_json:
        emit_json(report)
        return
    say(f"Ran {count(report.samples, 'sample')} ({report.engine})")
    for name, output in report.outputs.items():
        span = "" if output.span is None else ", from {:.4g} to {:.4g}".format(*output.span)
        say(f"  {name}: {output.dtype} {format_shape(output.shape)}{span}")
    for row in report.top:
        best = (
            f"{c['name'] or 'class ' + str(c['index'])} ({c['score']:.4g})" for c in row["classes"]
        )
        say(f"{row['file'] or 'Sample ' + str(row['sample'])}: {', '.join(best)}")
    if report.top and report.samples > len(report.top):
        say(f"and {report.samples - len(report.top):,} more, which --json lists")
    if report.detections is not None:
        show_detections(report.detections, report.samples, _MOST_SAMPLES)
    if report.saved is not None:
        say(f"Wrote {report.saved}")
