"""Bringing the channels of each rounded tensor to one size, so that none drowns in the rounding.

As in folding, a factor on a channel goes into the weights before it and comes out of those after
it. The factors are powers of two, so the float function stays the same, bit for bit. A layer that
reads a louder channel needs smaller weights for it, which then drown in their own rounding; so each
set of tied tensors goes only as far as gives the least noise from both.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from normfold.converter.passes.compress.int8.region import Region
from normfold.converter.passes.compress.int8.statistics import ChannelSpread
from normfold.converter.passes.half.channel_axis import channels_on
from normfold.converter.passes.half.channel_graph import ChannelGraph, trace
from normfold.converter.passes.half.layers import WeightedOp
from normfold.converter.passes.half.rescale_plan import Rescaling, tie_channels, tie_tensors
from normfold.runtime.base.types import Array
from normfold.runtime.graph.linear import Linear, read_linear
from normfold.runtime.graph.ops import POOLS, VIEWS
from normfold.runtime.graph.values import is_constant, op, operands

# How much of the spread to undo: in the channels' peaks, and in those of their readers' weights.
_STRENGTHS = ((0.25, 0), (0.5, 0), (0.75, 0), (1, 0), (0.25, 0.25), (0.5, 0.5), (0.75, 0.25))
_MOST_POWER = 6  # A channel that is quiet on the samples may not always be.
_DOUBTFUL, _CAUTION = 0.1, 2  # No echo is trusted above this quantile; it counts to this power.
_WORTH_IT, _WORTH_A_MUL = 1.2, 2.5  # How many times less noise there must be.
_USUAL_PEAKS = (2.0**-3, 2.0**10)  # Within these, float16 holds a grid's step and its ends.
_PASSING = VIEWS | POOLS | {"Add", "LeakyRelu", "PRelu", "Relu"}


def trace_region(graph: ir.Graph, region: Region, layers: Sequence[Linear]) -> ChannelGraph:
    """Factors pass only within the region, and to it from float ops that can give them for free."""
    touchable = set(region.nodes)
    for value in region.tensors:
        if value.producer() not in region.nodes:
            touchable.update(_free_source(value))
    wanted = {layer.x: channels_on(layer.in_axis, layer.inputs) for layer in layers}
    return trace(graph, set(graph) - touchable, wanted)


def _free_source(value: ir.Value) -> list[ir.Node]:
    """The nodes from a weighted one to this tensor, if nothing else reads what lies between."""
    chain = []
    while (node := value.producer()) is not None:
        chain.append(node)
        computed = [x for x in operands(node) if not is_constant(x)]
        if read_linear(node) or (op(node) in ("BatchNormalization", "Mul") and len(computed) == 1):
            return chain
        if op(node) not in _PASSING or len(computed) != 1:
            break
        if len((value := computed[0]).uses()) > 1 or value.is_graph_output():
            break
    return []


def plan_equalising(
    traced: ChannelGraph, spreads: Mapping[ir.Value, ChannelSpread], layers: Sequence[Linear]
) -> list[Rescaling]:
    """`spreads` has the tensors that are rounded."""
    groups, members = tie_channels(traced), defaultdict(list)
    for value, number in tie_tensors(traced).items():
        members[number].append(value)
    readers = defaultdict(list)
    for layer in layers:
        if (weighted := traced.layers.get(layer.node)) and weighted.aligned:
            readers[layer.x].append(weighted)

    rescalings = []
    for values in members.values():
        if not (rounded := [value for value in values if value in spreads]):
            continue
        ids = np.unique(np.concatenate([groups[value] for value in values]))
        own = {value: np.searchsorted(ids, groups[value]) for value in values}
        noise = _Noise(
            len(ids),
            [(own[value], spreads[value]) for value in rounded],
            [_Reader.of(w, own[v], spreads[v]) for v in rounded for w in readers[v]],
        )
        powers = noise.best(_WORTH_A_MUL if any(map(traced.is_pinned, values)) else _WORTH_IT)
        if moved := {value: powers[own[value]] for value in values if powers[own[value]].any()}:
            rescalings.append(Rescaling(moved, "its channels differ in size", None))
    return rescalings


def _likely_sizes(spread: ChannelSpread) -> Array:
    """How loud each channel may get on other data, as a share of the loudest.

    Where the two halves of the samples disagree on peaks, as in a late layer whose channels each
    wait for their own object, the next sample may disagree as much.
    """
    peaks = spread.peak
    if not peaks.any():
        return peaks
    echo = np.minimum(spread.echo, np.quantile(spread.echo[peaks > 0], _DOUBTFUL))
    return np.asarray(np.minimum(peaks / peaks.max() / np.maximum(echo, 1e-6) ** _CAUTION, 1))


@dataclass(frozen=True)
class _Reader:
    """A layer, by group, output and input. Sums of squares are shares of its result's."""

    ids: Array
    peaks: Array
    variance: Array
    importance: Array

    @staticmethod
    def of(layer: WeightedOp, ids: Array, spread: ChannelSpread) -> "_Reader":
        power, variance = layer.power().sum(axis=1), layer.by_input(spread.variance)
        total = float((power * variance).sum()) or np.inf
        peaks, places = np.abs(layer.weights).max(axis=3), layer.weights.shape[3]
        return _Reader(layer.by_input(ids), peaks, variance * places / total, power / total)

    def noise(self, factors: Array) -> float:
        """What rounding its weights adds."""
        own = factors[self.ids]
        steps = (self.peaks / own[:, None]).max(axis=2) / 127
        return float((steps**2).sum(axis=1) @ (self.variance * own**2).sum(axis=1))


class _Noise:
    """Twelve times the rounding noise of one set of tied tensors, for a factor on each group."""

    def __init__(
        self, count: int, tensors: list[tuple[Array, ChannelSpread]], readers: list[_Reader]
    ) -> None:
        self._tensors, self._readers = tensors, readers
        self._sizes, self._weights, self._importance = np.zeros((3, count))
        for ids, spread in tensors:
            np.maximum.at(self._sizes, ids, _likely_sizes(spread))
            if not readers:
                usual = spread.variance + (spread.variance.mean() or 1)
                np.add.at(self._importance, ids, 1 / usual / len(ids))
        for reader in readers:
            shares = reader.peaks / np.maximum(reader.peaks.max(axis=2, keepdims=True), 1e-30)
            np.maximum.at(self._weights, reader.ids, shares.max(axis=1))
            np.add.at(self._importance, reader.ids, reader.importance / len(readers))

    def __call__(self, powers: Array) -> float:
        factors = np.ldexp(1.0, powers)
        total = sum(reader.noise(factors) for reader in self._readers)
        for ids, spread in self._tensors:
            own = factors[ids]
            step = ((spread.high * own).max() - (spread.low * own).min()) / 255
            total += step**2 * float((self._importance[ids] / own**2).sum())
        return total

    def best(self, gain: float) -> Array:
        """The powers that give the least noise, unless that is less by no more than `gain`."""
        plain = np.zeros(len(self._sizes), np.int32)
        if not (alive := self._sizes > 0).any():
            return plain
        room = -np.log2(np.where(alive, self._sizes, 1))
        weights = np.log2(np.where(self._weights > 0, self._weights, 1))

        def powers(by_size: float, by_weight: float) -> Array:
            ideal = by_size * room + by_weight * weights
            ideal -= (ideal - room)[alive].max()  # The loudest channel stays as loud.
            whole = np.minimum(np.rint(ideal), np.floor(room)) * alive
            return np.asarray(np.clip(whole, -_MOST_POWER, _MOST_POWER), np.int32)

        found = min((powers(*strength) for strength in _STRENGTHS), key=self)
        found = found if gain * self(found) < self(plain) else plain
        peak = max(spread.peak.max() for _, spread in self._tensors)
        usual = _USUAL_PEAKS[0] <= peak <= _USUAL_PEAKS[1]
        return found if usual else found + np.int32(2 - np.rint(np.log2(peak)))
