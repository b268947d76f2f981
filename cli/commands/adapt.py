"""`normfold adapt`"""

from pathlib import Path
from typing import Any

import click

from normfold.cli.options.common import FRACTION
from normfold.cli.options.outputs import tuning_options
from normfold.cli.show.conversion import parity_exit, show_conversion
from normfold.cli.show.terminal import count, emit_json, progress, say, table, warn

_MOST_NORMS = 5


@click.command("adapt")
@tuning_options
@click.option(
    "--blend",
    type=FRACTION,
    default=0.0,
    help="The share of the old statistics to keep, for when samples are few.",
)
def command(source: Path, outputs: tuple[Path, ...], as_json: bool, **flags: Any) -> None:
    """Measure a model's norm statistics again on unlabelled samples.

    MODEL is an .onnx, .mlpackage or .mlmodel file whose norms are not yet folded.
    """
    from normfold.converter.jobs.adapt import adapt

    with parity_exit(as_json), progress("Adapting") as advance:
        report = adapt(source, *outputs, progress=advance, **flags)
    if as_json:
        emit_json(report)
    else:
        kept = f", keeping {report.blend:.0%} of the old statistics" if report.blend else ""
        say(
            f"Adapted {count(len(report.norms), 'norm')} to {count(report.samples, 'sample')}{kept}"
        )
        table(
            ("Moved most", "Mean, in deviations", "Deviation, as a factor"),
            ((n.name, f"{n.shift:.2f}", f"{n.spread:.2f}") for n in report.norms[:_MOST_NORMS]),
        )
        show_conversion(report.conversion)
    for warning in report.conversion.warnings:
        warn(warning)
