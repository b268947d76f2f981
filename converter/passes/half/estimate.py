"""How large a model's tensors get, judged by the statistics of its norms."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from normfold.converter.passes.half.channel_axis import ChannelAxis
from normfold.converter.passes.half.channel_graph import ChannelGraph
from normfold.converter.passes.half.channel_maps import BOUNDED, scaled_slots
from normfold.converter.passes.half.layers import WeightedOp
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
class ChannelMoments:
    """The mean and standard deviation of each channel of a tensor.

    For a norm's input, `cancellation` is the relative error of the norm's output once that input is
    rounded to float16. It is large where a large mean is taken off small deviations.
    """

    mean: Array
    deviation: Array
    cancellation: float = 0.0

    def peak(self) -> Array:
        return np.asarray(np.abs(self.mean) + DEVIATIONS * self.deviation)


NormMoments = dict[str, ChannelMoments]


def norm_statistics(model: ir.Model) -> NormMoments:
    """What the norms know of their inputs and outputs, by tensor name. Folding erases it."""
    statistics: NormMoments = {}
    for node in model.graph.all_nodes():
        if (parameters := read_norm(node)) is None:
            continue
        gamma, beta, mean, variance, _ = parameters
        x, y = node.inputs[0], node.outputs[0]
        assert x is not None and x.name is not None and y.name is not None
        with np.errstate(all="ignore"):  # Folding refuses faulty parameters, with a message.
            gain, deviation = np.abs(parameters.scale), np.sqrt(variance)
            size = np.linalg.norm(np.hypot(gamma, beta)) + SMALLEST
            cancellation = float(_ROUNDING * np.linalg.norm(gain * mean) / size)
            statistics[x.name] = ChannelMoments(mean, deviation, cancellation)
            statistics[y.name] = ChannelMoments(beta, gain * deviation)
    return statistics


def implied_scales(traced: ChannelGraph, statistics: NormMoments) -> dict[ir.Value, float]:
    """How large the first norms say that the inputs are, beside standard normal noise."""
    scales = {
        value: _implied_scale(traced, statistics, value)
        for value in traced.graph.inputs
        if value in traced.channels and IMAGE_KEY not in value.metadata_props
    }
    return {value: scale for value, scale in scales.items() if 0 < scale < np.inf}


def _implied_scale(traced: ChannelGraph, statistics: NormMoments, value: ir.Value) -> float:
    """Follow a deviation of 1 to the nearest norm; 0 if there is none. Biases add no deviation."""
    if (moments := statistics.get(value.name or "")) is not None:
        return float(moments.peak().max() / DEVIATIONS)
    spread, layers = np.ones(traced.channels[value].size), 0
    while (moments := statistics.get(value.name or "")) is None:
        node = next((user for user in value.consumers() if _keeps_deviations(traced, user)), None)
        if node is None:
            return 0.0
        if (layer := traced.layers.get(node)) is not None:
            spread, layers = layer.spread(spread), layers + layer.mixes
        else:
            mapping = traced.maps[node][0]
            spread = (
                spread[mapping.sources]
                if mapping.paired
                else np.full(mapping.targets.size, max(spread))
            )
        value = node.outputs[0]
    if layers > 2:
        return 0.0
    seen = moments.deviation
    if seen.size != spread.size:
        seen, spread = seen.max(keepdims=True), spread.max(keepdims=True)
    live = (seen > 0) & (spread > 0)
    return float(np.median(seen[live] / spread[live])) if live.any() else 0.0


def _keeps_deviations(traced: ChannelGraph, node: ir.Node) -> bool:
    return node in traced.layers or (
        node.op_type in _STEADY and len(traced.maps.get(node, ())) == 1
    )


@dataclass
class Estimate:
    """Peaks of the tensors near a norm; further off, guesses would pile up.

    `doubtful` says that the weights contradict some statistics.
    """

    peaks: Peaks = field(default_factory=dict)
    doubtful: bool = False


def estimate(
    traced: ChannelGraph, statistics: NormMoments, scales: Mapping[ir.Value, float]
) -> Estimate:
    """Carry the norms' statistics and the inputs' scales forward, through one layer at most."""
    result = Estimate()
    peaks: Peaks = {}
    layers_since: dict[ir.Value, int] = {}

    def settle(value: ir.Value, peak: Array | None) -> None:
        stated = _peak_from_norm(value, traced.channels[value], statistics)
        if stated is None:
            if peak is not None:
                peaks[value] = np.broadcast_to(peak, traced.channels[value].size).astype(np.float64)
            return
        if peak is not None and stated.any() and 0 < peak.max() < np.inf:
            result.doubtful |= not 1 / _AGREEMENT < stated.max() / peak.max() < _AGREEMENT
        peaks[value], layers_since[value] = stated, 0

    for value in filter(traced.channels.__contains__, traced.graph.inputs):
        pixels = IMAGE_KEY in value.metadata_props
        layers_since[value] = 0
        settle(value, np.array(255.0 if pixels else DEVIATIONS * scales.get(value, 1.0)))
    for node in traced.graph:
        operands = [x for x in node.inputs if x in traced.channels]
        for value in filter(traced.channels.__contains__, node.outputs):
            known = bool(operands) and all(x in peaks for x in operands)
            mixes = node in traced.layers and traced.layers[node].mixes
            layers_since[value] = max((layers_since[x] for x in operands), default=0) + mixes
            with np.errstate(all="ignore"):
                settle(value, _forward(traced, node, value, peaks) if known else None)
    result.peaks = {
        value: peak
        for value, peak in peaks.items()
        if layers_since[value] <= 1 and np.isfinite(peak).all()
    }
    return result


def _peak_from_norm(
    value: ir.Value, channels: ChannelAxis, statistics: NormMoments
) -> Array | None:
    if (moments := statistics.get(value.name or "")) is None:
        return None
    peak = moments.peak()
    same = peak.size == channels.size and rank(value) in (None, 1 - channels.axis)
    return peak if same else np.full(channels.size, peak.max())


def _forward(traced: ChannelGraph, node: ir.Node, value: ir.Value, peaks: Peaks) -> Array | None:
    """The peak of a node's result, given those of its operands."""
    if (layer := traced.layers.get(node)) is not None:
        return _through_layer(layer, peaks[layer.source]) if layer.aligned else None
    if node.op_type in BOUNDED:
        return np.array(1.0)
    operands = [
        peaks[x] if traced.channels[x] == traced.channels[value] else peaks[x].max()
        for x in node.inputs
        if x in peaks
    ]
    if node.op_type in ACTIVATIONS:
        return np.asarray(operands[0])
    if node.op_type == "Mul" and len(operands) == 2:
        return np.asarray(operands[0] * operands[1])
    if node not in traced.maps or node.op_type in _GROWING:
        return None
    join = np.hypot if node.op_type in ("Add", "Sub", "Sum") else np.maximum
    peak = np.zeros(traced.channels[value].size)
    for mapping in traced.maps[node]:
        if mapping.target is value:
            part = peaks[mapping.source][mapping.sources]
            peak[mapping.targets] = join(
                peak[mapping.targets], part if mapping.paired else part.max()
            )
    arrays = [a for slot in scaled_slots(node) if (a := constant(node.inputs[slot])) is not None]
    size = np.max([np.zeros_like(peak), *map(traced.channels[value].largest, arrays)], axis=0)
    if node.op_type == "Clip":
        return np.minimum(peak, size) if len(arrays) == 2 else peak
    return np.asarray(join(peak, size))


def _through_layer(layer: WeightedOp, peak: Array) -> Array:
    if (norm := read_norm(layer.node)) is not None:
        centred = np.maximum(layer.by_input(peak).ravel() - np.abs(norm.mean), 0)
        return np.asarray(np.abs(norm.scale) * centred + np.abs(norm.beta))
    return np.asarray(layer.spread(peak) + layer.bias())
