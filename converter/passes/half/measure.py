"""Measuring how large each channel gets, one run at a time."""

import math

import numpy as np
import onnx_ir as ir

from normfold.converter.passes.half.channels import WHOLE, Channels, rank
from normfold.converter.passes.half.flow import Flow
from normfold.runtime.base.types import Samples, Tensors
from normfold.runtime.engines.ort import exact_runner
from normfold.runtime.graph.float16 import Peaks
from normfold.runtime.graph.interface import input_specs
from normfold.runtime.graph.values import add_constant
from normfold.runtime.samples.batching import Plan, plan

_GAUGE = "#peaks"
_RUN_SIZE = 1 << 16


class Meter:
    """Keeps the peaks of every tensor over the runs so far. Infinities and NaN are passed over.

    Each tensor is reduced inside the graph, so no more of them are held than in an ordinary run.
    """

    def __init__(self, model: ir.Model, flow: Flow) -> None:
        self._values = list(flow.channels)
        self._ends = np.cumsum([channels.size for channels in flow.channels.values()])
        self._peaks = np.zeros(self._ends[-1])
        self._run = exact_runner(_with_gauges(model, flow))

    def run(self, feeds: Tensors) -> None:
        seen = self._run(as_single(feeds))[_GAUGE]
        self._peaks = np.maximum(self._peaks, np.where(np.isfinite(seen), seen, 0))

    def peaks(self) -> Peaks:
        return dict(zip(self._values, np.split(self._peaks, self._ends[:-1]), strict=True))


def sample_runs(model: ir.Model, samples: Samples) -> Plan:
    """Small samples go many at a time; large ones alone, to bound memory."""
    numbers = sum(math.prod(rows.shape[1:]) for rows in samples.values())
    return plan(input_specs(model), samples, max(1, min(64, _RUN_SIZE // max(numbers, 1))))


def as_single(feeds: Tensors) -> Tensors:
    """Samples come in the types of the interface, but the graph is float32 while we work on it."""
    return {
        name: array.astype(np.float32, copy=False) if array.dtype.kind in "fV" else array
        for name, array in feeds.items()
    }


def _with_gauges(model: ir.Model, flow: Flow) -> ir.Model:
    """A copy whose only output is the peaks of all tensors, end to end."""
    copy = model.clone()
    graph = copy.graph
    values = {value.name: value for node in graph for value in node.outputs}
    values.update({value.name: value for value in graph.inputs})
    gauges = [
        _gauge(graph, values[value.name], channels) for value, channels in flow.channels.items()
    ]
    result = _append(graph, "Concat", *gauges, axis=0)
    result.name, result.type = _GAUGE, ir.TensorType(ir.DataType.FLOAT)
    graph.outputs.clear()
    graph.outputs.append(result)
    return copy


def _append(graph: ir.Graph, op_type: str, *inputs: ir.Value, **attributes: int) -> ir.Value:
    node = ir.node(op_type, inputs, attributes, name=f"#gauge{len(graph)}")
    node.outputs[0].name = node.name
    graph.append(node)
    return node.outputs[0]


def _gauge(graph: ir.Graph, value: ir.Value, channels: Channels) -> ir.Value:
    def integers(*numbers: int) -> ir.Value:
        return add_constant(graph, "#integers", numbers, ir.DataType.INT64)

    sizes = _append(graph, "Abs", value)
    if channels != WHOLE and (after := range(channels.axis + 1, 0)):
        sizes = _append(graph, "ReduceMax", sizes, integers(*after), keepdims=0)
    if channels == WHOLE or rank(value) != -channels.axis:
        rows = _append(graph, "Reshape", sizes, integers(-1, channels.size))
        sizes = _append(graph, "ReduceMax", rows, integers(0), keepdims=0)
    return sizes
