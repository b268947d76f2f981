"""The two charts of the HTML report, as inline SVG on a logarithmic scale."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from html import escape

from normfold.cli.show.parity import number
from normfold.cli.show.terminal import printable
from normfold.converter.parity.results import LayerParity
from normfold.runtime.graph.float16 import LARGEST, SMALLEST_NORMAL

_WIDTH, _HEIGHT = 960, 236
_LEFT, _RIGHT, _TOP, _BOTTOM = 48, 950, 28, 212


@dataclass(frozen=True)
class _Axes:
    """Layers from left to right; powers of ten from `low` to `high`, to which values are held."""

    count: int
    low: int
    high: int

    def x(self, index: int) -> float:
        return round(_LEFT + (index + 0.5) * (_RIGHT - _LEFT) / self.count, 1)

    def y(self, value: float) -> float:
        power = self.low if value == 0 else min(max(math.log10(value), self.low), self.high)
        return round(_BOTTOM - (power - self.low) * (_BOTTOM - _TOP) / (self.high - self.low), 1)

    def line(self, values: Iterable[float], style: str) -> str:
        points = (f"{self.x(i)},{self.y(v)}" for i, v in enumerate(values) if not math.isnan(v))
        return f'<polyline class="{style}" points="{" ".join(points)}"/>'

    def dot(self, index: int, value: float, style: str, hint: str) -> str:
        if math.isnan(value):
            return ""
        radius = 5 if style == "bad" else 3.5 if self.count < 120 else 2
        return (
            f'<circle class="{style}" cx="{self.x(index)}" cy="{self.y(value)}" r="{radius}">'
            f"<title>{escape(printable(hint))}</title></circle>"
        )

    def draw(self, name: str, legend: Sequence[tuple[str, str]], marks: Iterable[str]) -> str:
        parts = []
        for power in range(self.high, self.low - 1, -math.ceil((self.high - self.low) / 7)):
            y = self.y(10.0**power)
            parts.append(f'<line class="grid" x1="{_LEFT}" x2="{_RIGHT}" y1="{y}" y2="{y}"/>')
            parts.append(f'<text x="{_LEFT - 6}" y="{y + 4}" text-anchor="end">1e{power}</text>')
        for place, (style, text) in enumerate(legend):
            x = _LEFT + 200 * place
            parts.append(f'<rect class="{style}" x="{x}" y="6" width="10" height="10" rx="5"/>')
            parts.append(f'<text x="{x + 15}" y="15">{text}</text>')
        parts.append(f'<text x="{_LEFT}" y="{_HEIGHT - 6}">input</text>')
        parts.append(f'<text x="{_RIGHT}" y="{_HEIGHT - 6}" text-anchor="end">output</text>')
        return (
            f'<div class="wide"><svg id="{name}" role="img" aria-label="{name} by layer" '
            f'viewBox="0 0 {_WIDTH} {_HEIGHT}">{"".join([*parts, *marks])}</svg></div>'
        )


def _axes(count: int, values: Iterable[float], lowest: int) -> _Axes:
    powers = [math.log10(value) for value in values if 0 < value < math.inf] or [0.0]
    low = max(math.floor(min(powers)), lowest)
    return _Axes(count, low, min(max(math.floor(max(powers)) + 1, low + 2), 39))


def error_chart(layers: Sequence[LayerParity]) -> str:
    values = [v for layer in layers for v in (layer.error, layer.local_error, layer.limit)]
    axes = _axes(len(layers), values, lowest=-9)
    marks = [
        axes.line((layer.limit for layer in layers), "limit"),
        axes.line((layer.error for layer in layers), "line"),
    ]
    for index, layer in enumerate(layers):
        hint = f"{layer.node}: {number(layer.local_error)} made here, {number(layer.error)} so far"
        marks.append(axes.dot(index, layer.local_error, "bad" if layer.diverges else "main", hint))
    legend = [
        ("main", "made in the layer"),
        ("other", "so far"),
        ("bad", "above its limit (dashed)"),
    ]
    return axes.draw("error", legend, marks)


def range_chart(layers: Sequence[LayerParity]) -> str:
    peaks = [peak for layer in layers for peak in (layer.reference_peak, layer.candidate_peak)]
    axes = _axes(len(layers), [*peaks, LARGEST * 3, SMALLEST_NORMAL], lowest=-12)
    top, bottom = axes.y(LARGEST), axes.y(SMALLEST_NORMAL)
    size = f'width="{_RIGHT - _LEFT}" height="{bottom - top:.1f}"'
    marks = [f'<rect class="band" x="{_LEFT}" y="{top}" {size}/>']
    for y, text in ((top, "65504: float16 overflows"), (bottom, "6.1e-5: float16 loses digits")):
        marks.append(f'<line class="limit" x1="{_LEFT}" x2="{_RIGHT}" y1="{y}" y2="{y}"/>')
        marks.append(f'<text x="{_RIGHT}" y="{y - 4}" text-anchor="end">{text}</text>')
    for index, layer in enumerate(layers):
        ours, theirs = layer.reference_peak, layer.candidate_peak
        hint = f"{layer.node}: {ours:.3g} in the reference, {theirs:.3g} in the candidate"
        outside = theirs > LARGEST or (theirs < SMALLEST_NORMAL and ours > 0)
        marks.append(axes.dot(index, ours, "other", hint))
        marks.append(axes.dot(index, theirs, "bad" if outside else "main", hint))
    legend = [
        ("main", "candidate"),
        ("other", "reference, where it differs"),
        ("bad", "outside float16"),
    ]
    return axes.draw("range", legend, marks)
