"""What a conversion did, for `convert`, `adapt` and `train`."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import click

from normfold.cli.show.compression import compression_lines
from normfold.cli.show.parity import show_parity
from normfold.cli.show.terminal import count, emit_json, file_size, say, warn

if TYPE_CHECKING:
    from normfold.converter.pipeline.reports import ConversionReport, OutputReport

_PRECISIONS = {"fp16": "float16", "fp32": "float32", "fp64": "float64"}
_MOST_LINES = 6


@contextmanager
def parity_exit(as_json: bool, key: str | None = "conversion") -> Iterator[None]:
    """Show a failed check of a saved file, under `key` in JSON, and exit with 1."""
    from normfold.converter.pipeline.reports import ParityError

    try:
        yield
    except ParityError as error:
        if as_json:
            emit_json(error.report if key is None else {key: error.report})
        else:
            show_conversion(error.report)
        for warning in error.report.warnings:
            warn(warning)
        click.echo("The check failed, so nothing was written.", err=True)
        raise SystemExit(1) from error


def show_conversion(report: "ConversionReport") -> None:
    from normfold.runtime.formats.table import FORMATS

    for note in report.notes:
        say(f"Note: {note}")
    for output in report.outputs:
        kind = f"{FORMATS[output.format].title}, {_PRECISIONS[output.precision]}"
        verb = "Wrote" if report.written else "Did not write"
        say(f"{verb} {output.path} ({kind}, {file_size(output.size)})")
        _show_changes(output)
        if (parity := output.parity) is None:
            say("  Parity: not checked")
        else:
            show_parity(parity, "  ")


def _show_changes(output: "OutputReport") -> None:
    kept = Counter(norm.reason for norm in output.norms if not norm.folded)
    merged = f"; {count(output.merged_branches, 'branch')} merged" if output.merged_branches else ""
    say(f"  Norms: {len(output.norms) - kept.total()} of {len(output.norms)} folded{merged}")
    _show_some([f"{number} kept: {reason}" for reason, number in kept.most_common()])
    if output.compression is not None:
        first, *more = compression_lines(output.compression)
        say(f"  {first}")
        _show_some(more)
    if output.repairs:
        say(f"  Float16: {count(len(output.repairs), 'repair')}")
        _show_some([f"{r.node}: {r.detail.rstrip('.')}; cost: {r.cost}" for r in output.repairs])
    if output.float32_ops:
        share = f"{output.float32_share:.1%}" if output.float32_share >= 1e-3 else "under 0.1%"
        ops = count(len(output.float32_ops), "op")
        say(f"  {ops} left in float32, off the Neural Engine: {share} of the arithmetic")
        remedies = dict.fromkeys(repair.remedy for repair in output.repairs if repair.remedy)
        _show_some(
            [f"To bring {'some' if len(remedies) > 1 else 'it'} back, {r}" for r in remedies]
        )
    if output.precision == "fp16" and output.safe_inputs:
        say(f"  {describe_safe_inputs(output.safe_inputs)}")


def describe_safe_inputs(ranges: dict[str, list[float]]) -> str:
    from normfold.runtime.graph.safe_inputs import format_range

    return "Safe inputs: " + ", ".join(f"'{n}' from {format_range(r)}" for n, r in ranges.items())


def _show_some(lines: list[str]) -> None:
    for line in lines[:_MOST_LINES]:
        say(f"    {line}")
    if len(lines) > _MOST_LINES:
        say(f"    and {len(lines) - _MOST_LINES} more, which --json lists")
