"""How large a model's tensors get, judged by the statistics of its norms."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from normfold.converter.passes.half.channel_maps import BOUNDED, carried_slots
from normfold.converter.passes.half.channels import Channels
from normfold.converter.passes.half.flow import Flow
from normfold.converter.passes.half.layers import Layer
from normfold.converter.passes.half.sensitivity import ACTIVATIONS
from normfold.runtime.base.types import Array
from normfold.runtime.graph.float16 import SMALLEST, Peaks
from normfold.runtime.graph.interface import IMAGE_KEY
from normfold.runtime.graph.norms import read_norm
from normfold.runtime.graph.ops import VIEWS
from normfold.runtime.graph.values import constant, rank

DEVIATIONS = 8.0
"""How far from its mean a channel is taken to stray; activations have long tails."""

_AGREEMENT = 32.0  # The factor by which weights and statistics may disagree in a sound model.
_ROUNDING = 2.0**-12.3  # The root mean square of float16's relative rounding error.

# How much these grow depends on how many numbers they take in, or how small a divisor gets.
_GROWING = "MatMul Div CumSum LpPool GlobalLpPool ReduceSum ReduceL1 ReduceL2".split()
# With one computed operand, these change its deviation by a small factor at most.
_STEADY = {
    *VIEWS,
    *"Abs Add AveragePool LeakyRelu MaxPool Neg Pad PRelu Relu Resize Slice Sub".split(),
}


@dataclass(frozen=True)
class Moments:
    """The mean and standard deviation of each channel of a tensor.

    For a norm's input, `blur` is the relative error of the norm's output once that input is
    rounded to float16. It is large where a large mean is taken off small deviations.
    """

    mean: Array
    deviation: Array
    blur: float = 0.0

    def peak(self) -> Array:
        return np.asarray(np.abs(self.mean) + DEVIATIONS * self.deviation)


Statistics = dict[str, Moments]


def norm_statistics(model: ir.Model) -> Statistics:
    """What the norms know of their inputs and outputs, by tensor name. Folding erases it."""
    statistics: Statistics = {}
    for node in model.graph.all_nodes():
        if (parameters := read_norm(node)) is None:
            continue
        gamma, beta, mean, variance, _ = parameters
        x, y = node.inputs[0], node.outputs[0]
        assert x is not None and x.name is not None and y.name is not None
        with np.errstate(all="ignore"):  # Folding refuses faulty parameters, with a message.
            gain, deviation = np.abs(parameters.scale), np.sqrt(variance)
            size = np.linalg.norm(np.hypot(gamma, beta)) + SMALLEST
            blur = float(_ROUNDING * np.linalg.norm(gain * mean) / size)
            statistics[x.name] = Moments(mean, deviation, blur)
            statistics[y.name] = Moments(beta, gain * deviation)
    return statistics


def implied_scales(flow: Flow, statistics: Statistics) -> dict[ir.Value, float]:
    """How large the first norms say that the inputs are, beside standard normal noise."""
    scales = {
        value: _implied_scale(flow, statistics, value)
        for value in flow.graph.inputs
        if value in flow.channels and IMAGE_KEY not in value.metadata_props
    }
    return {value: scale for value, scale in scales.items() if 0 < scale < np.inf}


def _implied_scale(flow: Flow, statistics: Statistics, value: ir.Value) -> float:
    """Follow a deviation of 1 to the nearest norm; 0 if there is none. Biases add no deviation."""
    if (moments := statistics.get(value.name or "")) is not None:
        return float(moments.peak().max() / DEVIATIONS)
    spread, layers = np.ones(flow.channels[value].size), 0
    while (moments := statistics.get(value.name or "")) is None:
        node = next((user for user in value.consumers() if _keeps_deviations(flow, user)), None)
        if node is None:
            return 0.0
        if (layer := flow.layers.get(node)) is not None:
            spread, layers = layer.spread(spread), layers + layer.mixes
        else:
            link = flow.links[node][0]
            spread = (
                spread[link.sources] if link.paired else np.full(link.targets.size, max(spread))
            )
        value = node.outputs[0]
    if layers > 2:
        return 0.0
    seen = moments.deviation
    if seen.size != spread.size:
        seen, spread = seen.max(keepdims=True), spread.max(keepdims=True)
    live = (seen > 0) & (spread > 0)
    return float(np.median(seen[live] / spread[live])) if live.any() else 0.0


def _keeps_deviations(flow: Flow, node: ir.Node) -> bool:
    return node in flow.layers or (node.op_type in _STEADY and len(flow.links.get(node, ())) == 1)


@dataclass
class Estimate:
    """Peaks of the tensors near a norm; further off, guesses would pile up.

    `doubtful` says that the weights contradict some statistics.
    """

    peaks: Peaks = field(default_factory=dict)
    doubtful: bool = False


def estimate(flow: Flow, statistics: Statistics, scales: Mapping[ir.Value, float]) -> Estimate:
    """Carry the norms' statistics and the inputs' scales forward, through one layer at most."""
    result = Estimate()
    peaks: Peaks = {}
    layers_since: dict[ir.Value, int] = {}

    def settle(value: ir.Value, peak: Array | None) -> None:
        anchor = _anchor(value, flow.channels[value], statistics)
        if anchor is None:
            if peak is not None:
                peaks[value] = np.broadcast_to(peak, flow.channels[value].size).astype(np.float64)
            return
        if peak is not None and anchor.any() and 0 < peak.max() < np.inf:
            result.doubtful |= not 1 / _AGREEMENT < anchor.max() / peak.max() < _AGREEMENT
        peaks[value], layers_since[value] = anchor, 0

    for value in filter(flow.channels.__contains__, flow.graph.inputs):
        pixels = IMAGE_KEY in value.metadata_props
        layers_since[value] = 0
        settle(value, np.array(255.0 if pixels else DEVIATIONS * scales.get(value, 1.0)))
    for node in flow.graph:
        operands = [x for x in node.inputs if x in flow.channels]
        for value in filter(flow.channels.__contains__, node.outputs):
            known = bool(operands) and all(x in peaks for x in operands)
            mixes = node in flow.layers and flow.layers[node].mixes
            layers_since[value] = max((layers_since[x] for x in operands), default=0) + mixes
            with np.errstate(all="ignore"):
                settle(value, _forward(flow, node, value, peaks) if known else None)
    result.peaks = {
        value: peak
        for value, peak in peaks.items()
        if layers_since[value] <= 1 and np.isfinite(peak).all()
    }
    return result


def _anchor(value: ir.Value, channels: Channels, statistics: Statistics) -> Array | None:
    if (moments := statistics.get(value.name or "")) is None:
        return None
    peak = moments.peak()
    same = peak.size == channels.size and rank(value) in (None, 1 - channels.axis)
    return peak if same else np.full(channels.size, peak.max())


def _forward(flow: Flow, node: ir.Node, value: ir.Value, peaks: Peaks) -> Array | None:
    """The peak of a node's result, given those of its operands."""
    if (layer := flow.layers.get(node)) is not None:
        return _through_layer(layer, peaks[layer.source]) if layer.aligned else None
    if node.op_type in BOUNDED:
        return np.array(1.0)
    operands = [
        peaks[x] if flow.channels[x] == flow.channels[value] else peaks[x].max()
        for x in node.inputs
        if x in peaks
    ]
    if node.op_type in ACTIVATIONS:
        return np.asarray(operands[0])
    if node.op_type == "Mul" and len(operands) == 2:
        return np.asarray(operands[0] * operands[1])
    if node not in flow.links or node.op_type in _GROWING:
        return None
    join = np.hypot if node.op_type in ("Add", "Sub", "Sum") else np.maximum
    peak = np.zeros(flow.channels[value].size)
    for link in flow.links[node]:
        if link.target is value:
            part = peaks[link.source][link.sources]
            peak[link.targets] = join(peak[link.targets], part if link.paired else part.max())
    arrays = [a for slot in carried_slots(node) if (a := constant(node.inputs[slot])) is not None]
    size = np.max([np.zeros_like(peak), *map(flow.channels[value].largest, arrays)], axis=0)
    if node.op_type == "Clip":
        return np.minimum(peak, size) if len(arrays) == 2 else peak
    return np.asarray(join(peak, size))


def _through_layer(layer: Layer, peak: Array) -> Array:
    if (norm := read_norm(layer.node)) is not None:
        centred = np.maximum(layer.by_input(peak).ravel() - np.abs(norm.mean), 0)
        return np.asarray(np.abs(norm.scale) * centred + np.abs(norm.beta))
    return np.asarray(layer.spread(peak) + layer.bias())
