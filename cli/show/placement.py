"""Shows where a model's ops run, for `inspect` and `bench`."""

from typing import TYPE_CHECKING

from normfold.cli.show.terminal import count, say, table

if TYPE_CHECKING:
    from normfold.runtime.engines.coreml.compute_plan import PlacedOp
    from normfold.runtime.engines.coreml.placement import Placement

_NAMES_SHOWN = 3


def show_placement(placement: "Placement") -> None:
    title = (
        "Neural Engine forecast (from published limits, not from a device)"
        if placement.forecast
        else "Core ML's compute plan on this Mac"
    )
    shares = [
        f"{count(number, 'op')} on the {unit}{_cost(placement, unit)}"
        for unit, number in placement.counts.items()
    ]
    say(f"{title}: {', '.join(shares) or 'no ops'}")
    groups: dict[tuple[str, str], list[PlacedOp]] = {}
    for op in placement.ops:
        if op.reason is not None:
            groups.setdefault((op.unit, op.reason), []).append(op)
    if groups:
        rows = [(len(ops), unit, reason, _examples(ops)) for (unit, reason), ops in groups.items()]
        table(["Ops", "Unit", "Why not the Neural Engine", "Such as"], rows)
    for note in placement.notes:
        say(f"  {note}")


def _cost(placement: "Placement", unit: str) -> str:
    total = sum(op.cost or 0 for op in placement.ops)
    own = sum(op.cost or 0 for op in placement.ops if op.unit == unit)
    return f" ({own / total:.0%} of the estimated cost)" if total else ""


def _examples(ops: "list[PlacedOp]") -> str:
    return ", ".join(f"{op.name} ({op.kind})" for op in ops[:_NAMES_SHOWN])
