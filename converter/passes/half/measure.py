"""Measuring how large each channel gets, one run at a time."""

import math

import numpy as np
import onnx_ir as ir

from normfold.converter.passes.half.channel_axis import WHOLE, ChannelAxis
from normfold.converter.passes.half.channel_graph import ChannelGraph
from normfold.runtime.base.types import Samples, Tensors
from normfold.runtime.engines.ort import exact_runner
from normfold.runtime.graph.builder import Builder
from normfold.runtime.graph.float16 import Peaks
from normfold.runtime.graph.interface import input_specs
from normfold.runtime.graph.values import rank
from normfold.runtime.graph.walk import values_of
from normfold.runtime.samples.batching import Plan, plan

_PEAKS = "#peaks"
_RUN_SIZE = 1 << 16  # Input numbers in a run: enough to hide the cost of a call, in little memory.


class PeakObserver:
    """Keeps the peaks of every tensor over the runs so far. Infinities and NaN are passed over.

    Each tensor is reduced inside the graph, so no more of them are held than in an ordinary run.
    """

    def __init__(self, model: ir.Model, traced: ChannelGraph) -> None:
        self._values = list(traced.channels)
        self._ends = np.cumsum([channels.size for channels in traced.channels.values()])
        self._peaks = np.zeros(self._ends[-1])
        self._run = exact_runner(_with_peaks_output(model, traced))

    def run(self, feeds: Tensors) -> None:
        seen = self._run(as_single(feeds))[_PEAKS]
        self._peaks = np.maximum(self._peaks, np.where(np.isfinite(seen), seen, 0))

    def peaks(self) -> Peaks:
        return dict(zip(self._values, np.split(self._peaks, self._ends[:-1]), strict=True))


def sample_runs(model: ir.Model, samples: Samples, most: int = 64) -> Plan:
    """Small samples go many at a time; large ones alone, to bound memory."""
    numbers = sum(math.prod(rows.shape[1:]) for rows in samples.values())
    return plan(input_specs(model), samples, max(1, min(most, _RUN_SIZE // max(numbers, 1))))


def as_single(feeds: Tensors) -> Tensors:
    """Samples come in the types of the interface, but the graph is float32 while we work on it."""
    return {
        name: array.astype(np.float32, copy=False) if array.dtype.kind in "fV" else array
        for name, array in feeds.items()
    }


def _with_peaks_output(model: ir.Model, traced: ChannelGraph) -> ir.Model:
    """A copy whose only output is the peaks of all tensors, end to end."""
    copy = model.clone()
    values = {value.name: value for value in values_of(copy.graph)}
    build = Builder(copy.graph, _PEAKS)
    peaks = [_peaks(build, values[x.name], channels) for x, channels in traced.channels.items()]
    result = build.op("Concat", *peaks, name=_PEAKS, axis=0)
    result.type = ir.TensorType(ir.DataType.FLOAT)
    copy.graph.outputs.clear()
    copy.graph.outputs.append(result)
    return copy


def _peaks(build: Builder, value: ir.Value, channels: ChannelAxis) -> ir.Value:
    sizes = build.op("Abs", value)
    if channels != WHOLE and (after := range(channels.axis + 1, 0)):
        sizes = build.op("ReduceMax", sizes, after, keepdims=0)
    if channels == WHOLE or rank(value) != -channels.axis:
        rows = build.op("Reshape", sizes, [-1, channels.size])
        sizes = build.op("ReduceMax", rows, [0], keepdims=0)
    return sizes
