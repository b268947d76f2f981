"""Quantised weights that use so few of their 256 codes that a file can store an index for each.

In a graph they are ordinary 8-bit weights, so no pass needs to know. Writers pack them.
"""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from normfold.runtime.base.types import Array
from normfold.runtime.graph.quantised import Quantised

_WANTED = "normfold.palettes"
_LEAST_SAVING = 256  # Bytes. A palette and its description take about so many.


@dataclass(frozen=True)
class Palette:
    """codes − zero = entries[indices], and there are 2^bits entries."""

    bits: int
    entries: Array
    indices: Array


def find_palette(weights: Quantised, widths: tuple[int, ...] = (2, 3, 4, 6)) -> Palette | None:
    """In the least of the widths that holds it, if that is worth the while."""
    if weights.codes.itemsize != 1 or weights.codes.size <= _LEAST_SAVING:
        return None
    places = weights.codes.astype(np.int16) + (255 - weights.spread(weights.zero.astype(np.int16)))
    used = np.zeros(511, bool)
    used[places] = True
    entries = np.flatnonzero(used) - 255
    bits = next((bits for bits in widths if len(entries) <= 2**bits), 8)
    if (8 - bits) * places.size < 8 * _LEAST_SAVING or not -128 <= entries[0] <= entries[-1] < 128:
        return None
    indices = (np.cumsum(used) - 1).astype(np.uint8)[places]
    return Palette(bits, np.pad(entries, (0, 2**bits - len(entries))).astype(np.int8), indices)


def whole_multiples(entries: Array) -> tuple[Array, float] | None:
    """A palette as 8-bit codes and a power of two, if it is exactly their product."""
    wide = entries.astype(np.float64)
    if not np.isfinite(wide).all():
        return None
    unit = float(np.ldexp(1.0, np.frexp(np.abs(wide).max(initial=0))[1] - 7))
    codes = wide / unit
    return (codes.astype(np.int8), unit) if (codes == np.rint(codes)).all() else None


def want_palettes(graph: ir.Graph) -> None:
    """Say that a model is to be small, rather than in the form that integer kernels look for."""
    graph.meta[_WANTED] = True


def wants_palettes(graph: ir.Graph) -> bool:
    return _WANTED in graph.meta
