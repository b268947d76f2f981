"""A comparison of two models, in a screenful of text."""

import math
from typing import TYPE_CHECKING

from normfold.cli.show.faults import show_faults
from normfold.cli.show.terminal import count, say, table

if TYPE_CHECKING:
    from normfold.converter.parity.results import Divergence, LayerParity, OutputParity, Parity

_MOST_OUTPUTS = 8
_MOST_LAYERS = 6
_MOST_NODES = 6


def number(value: float) -> str:
    return f"{value:.1e}" if math.isfinite(value) else "-" if math.isnan(value) else "inf"


def headline(parity: "Parity") -> str:
    if not parity.checked:
        return "not checked"
    samples = count(parity.samples, "generated sample" if parity.generated_inputs else "sample")
    return f"{'passed' if parity.passed else 'FAILED'} on {samples} ({parity.engine})"


def answers(parity: "Parity") -> list[tuple[str, str, str]]:
    return [
        (
            question.title(),
            answer.upper() if answer == "failed" else answer,
            parity.reasons[question],
        )
        for question, answer in parity.questions.items()
    ]


def agreement(output: "OutputParity") -> str:
    return "-" if output.top1_agreement is None else f"{output.top1_agreement:.1%}"


def _output_line(output: "OutputParity") -> str:
    if output.problem is not None:
        return f"{output.name}: {output.problem}"
    limit = "limit" if output.passed else f"on sample {output.worst_sample}, ABOVE the limit of"
    top1 = "" if output.top1_agreement is None else f", top-1 agreement {agreement(output)}"
    return (
        f"{output.name}: error {number(output.error)} ({limit} {number(output.tolerance)}), "
        f"largest difference {number(output.max_difference)}{top1}"
    )


def divergence_lines(first: "Divergence") -> list[str]:
    lines = [
        f"First divergence: {first.node} ({first.op})",
        f"Cause: {first.cause}: {first.detail}.",
    ]
    if others := [name for name in first.nodes if name != first.node]:
        more = f" and {len(others) - _MOST_NODES} more" if len(others) > _MOST_NODES else ""
        lines.append(
            f"The candidate computes it together with {', '.join(others[:_MOST_NODES])}{more}."
        )
    return lines


def _layers_to_show(layers: list["LayerParity"]) -> list["LayerParity"]:
    """Those that diverge, or else those that make the most error, in the network's order."""
    if diverging := [layer for layer in layers if layer.diverges]:
        return diverging[:_MOST_LAYERS]
    erring = [layer for layer in layers if layer.local_error > 0]
    top = sorted(erring, key=lambda layer: -layer.local_error)[:3]
    return [layer for layer in layers if layer in top]


def show_parity(parity: "Parity", indent: str = "") -> None:
    say(f"{indent}Parity: {headline(parity)}")
    for question, answer, reason in answers(parity):
        say(f"{indent}  {question}: {answer}" + (f": {reason}" if reason else ""))
    outputs = sorted(parity.outputs, key=lambda output: output.passed)
    for output in outputs[:_MOST_OUTPUTS]:
        say(f"{indent}    {_output_line(output)}")
    if len(outputs) > _MOST_OUTPUTS:
        say(f"{indent}    and {count(len(outputs) - _MOST_OUTPUTS, 'more output')}")
    if parity.layers:
        diverging = sum(layer.diverges for layer in parity.layers)
        say(f"{indent}Layers: {len(parity.layers)} compared, {diverging or 'none'} diverging")
        rows = [
            (
                indent + layer.node,
                layer.op,
                *map(number, (layer.local_error, layer.limit, layer.error)),
            )
            for layer in _layers_to_show(parity.layers)
        ]
        if rows:
            table((indent + "node", "op", "error made here", "limit", "error so far"), rows)
    if parity.first_divergence is not None:
        for line in divergence_lines(parity.first_divergence):
            say(indent + line)
    show_faults(parity.device_faults, indent)
    for note in parity.notes:
        say(f"{indent}Note: {note}")
