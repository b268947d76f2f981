"""Choosing the 256 values that a tensor is rounded to, and writing that rounding into the graph."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from normfold.converter.passes.compress.int8.statistics import Histogram
from normfold.runtime.base.types import Array
from normfold.runtime.graph import lineage
from normfold.runtime.graph.builder import builder_after
from normfold.runtime.graph.float16 import LARGEST, SMALLEST_NORMAL

_ENDS = np.geomspace(1, 1 / 16, 49)  # The shares of each end of the range that are tried.


@dataclass(frozen=True)
class ByteGrid:
    """real = (code − zero) · step, for codes from 0 to 255."""

    step: float
    zero: int


def choose_grid(histogram: Histogram, half: bool) -> ByteGrid:
    """The one with the least squared error, of rounding within it and of clipping beyond it."""
    centres, counts = histogram.centres, histogram.counts
    lows, highs = histogram.low * _ENDS, histogram.high * _ENDS
    below = np.square(np.maximum(lows[:, None] - centres, 0)) @ counts
    above = np.square(np.maximum(centres - highs[:, None], 0)) @ counts
    steps = (highs - lows[:, None]) / 255
    errors = below[:, None] + above + counts.sum() * steps**2 / 12
    low, high = np.unravel_index(errors.argmin(), errors.shape)
    step = float(storable(steps[low, high] or 1.0, half, upward=False))
    return ByteGrid(step, int(np.clip(np.rint(-lows[low] / step), 0, 255)))


def storable(steps: Array | float, half: bool, upward: bool) -> Array:
    """Steps as normal numbers of the file's precision, so that narrowing moves no grid."""
    kind = np.float16 if half else np.float32
    exact = np.clip(steps, SMALLEST_NORMAL if half else 1e-15, LARGEST if half else None)
    near = np.asarray(exact, kind)
    beyond = near < exact if upward else near > exact
    other = np.nextafter(near, kind(np.inf if upward else 0))
    return np.where(beyond, other, near).astype(np.float32)


def round_to_grid(value: ir.Value, grid: ByteGrid, nodes: Collection[ir.Node]) -> None:
    """For the `nodes` that read a tensor or, if one of them makes it, for all its readers."""
    b, name = builder_after(value), str(value.name)
    step = b.constant(np.array(grid.step, np.float32), f"{name}.step")
    zero = b.constant(np.array(grid.zero, np.uint8), f"{name}.zero")
    uses = list(value.uses())
    codes = b.op("QuantizeLinear", value, step, zero, name=f"{name}.codes")
    codes.dtype, codes.shape = ir.DataType.UINT8, value.shape
    rounded = b.op("DequantizeLinear", codes, step, zero, name=f"{name}.rounded", like=value)
    if everywhere := value.producer() in nodes:
        lineage.takes_over(rounded, value)
        rounded.metadata_props.update(value.metadata_props)
        rounded.doc_string = value.doc_string
        value.meta.clear()
        value.metadata_props.clear()
        value.name = f"{name}.exact"
        assert value.graph is not None
        for position, output in enumerate(value.graph.outputs):
            if output is value:
                value.graph.outputs[position] = rounded
    for reader, slot in uses:
        if everywhere or reader in nodes:
            reader.replace_input_with(slot, rounded)
