"""`normfold bench`"""

from pathlib import Path
from typing import Any

import click

from normfold.cli.options.common import PATH, device_option, shape_option
from normfold.cli.options.samples import sample_options
from normfold.cli.show.terminal import emit_json, json_option, progress, say, table, warn


@click.command("bench")
@click.argument("models", type=PATH, nargs=-1, required=True)
@sample_options
@shape_option("The sizes of a generated input.")
@device_option
@click.option("--runs", type=click.IntRange(1), default=50, show_default=True, help="Timed runs.")
@click.option(
    "--threads",
    type=click.IntRange(0, 1024),
    default=0,
    help="For ONNX on the CPU.  [default: all]",
)
@json_option
def command(models: tuple[Path, ...], as_json: bool, **settings: Any) -> None:
    """Time models side by side: load, median and p90 latency."""
    from normfold.cli.show.placement import show_placement
    from normfold.converter.jobs.bench import time_models
    from normfold.runtime.graph.interface import format_shape

    with progress("Timing") as advance:
        timings = time_models(models, progress=advance, **settings)
    if as_json:
        emit_json({"models": timings})
    else:
        rows = (
            (
                t.model,
                " ".join(map(format_shape, t.shapes.values())),
                f"{t.load_ms:.0f}",
                f"{t.median_ms:.3f}",
                f"{t.p90_ms:.3f}",
                f"{t.speedup:.2f}x",
                t.engine,
            )
            for t in timings
        )
        table(("model", "input", "load ms", "median ms", "p90 ms", "speed", "engine"), rows)
        for timing in timings:
            if timing.placement is not None:
                say(f"{timing.model}:")
                show_placement(timing.placement)
    if any(timing.emulated for timing in timings):
        warn("An emulated time says nothing about the model's speed on an Apple device.")
    if len({tuple(timing.shapes.values()) for timing in timings}) > 1:
        warn("The models ran on inputs of different shapes; --shape sets those that are free.")
