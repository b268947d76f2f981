"""What compression did, and what it cost."""

from collections import Counter
from typing import TYPE_CHECKING

from normfold.cli.show.terminal import count

if TYPE_CHECKING:
    from normfold.converter.parity.loss import OutputLoss
    from normfold.converter.passes.compress.report import CompressionReport


def compression_lines(report: "CompressionReport") -> list[str]:
    """A headline, and then a line for each output, those that fail first."""
    layers = Counter(layer.bits for layer in report.layers)
    widths = ", ".join(f"{count(n, 'layer')} of {bits} bits" for bits, n in sorted(layers.items()))
    lines = [f"Compression: {report.bits_per_weight:.2f} bits a weight in all; {widths}"]
    if integer := sum(layer.integer for layer in report.layers):
        lines[0] += f", {integer} with activations of 8 bits"
    return lines + loss_lines(report.losses, report.samples, report.made_samples)


def loss_lines(losses: "list[OutputLoss]", number: int, made: bool) -> list[str]:
    lines, samples = [], count(number, "made sample" if made else "sample")
    for loss in sorted(losses, key=lambda loss: loss.passed):
        limit = "limit" if loss.passed else "ABOVE the limit of"
        top1 = "" if loss.top1_agreement is None else f", top-1 agreement {loss.top1_agreement:.0%}"
        lines.append(
            f"{loss.name}: loss {loss.loss:.2g} ({limit} {loss.limit:.2g}){top1}, "
            f"on {samples} that did not calibrate"
        )
    return lines
