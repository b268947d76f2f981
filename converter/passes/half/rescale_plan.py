"""Choosing a power of two for each channel, so that every tensor and weight suits float16.

Channel maps couple channels into groups that must share a factor, as in pruning: a channel of a
residual stream, from each layer that adds to it to each that reads it. The tensors that they
connect form a component, which is rescaled as a whole or not at all.
"""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from normfold.converter.passes.half.channel_graph import ChannelGraph
from normfold.converter.passes.half.sensitivity import (
    ReferenceSizes,
    range_fault,
    underflow_loss,
    weight_fault,
)
from normfold.runtime.base.types import Array
from normfold.runtime.graph.float16 import (
    ACCUMULATOR_LIMIT,
    FREE_HEADROOM,
    FREE_LOSS,
    SMALLEST,
    Peaks,
    ceiling,
)
from normfold.runtime.graph.source_names import source_name

_MIDDLE = 3
"""A rescaled channel peaks near 2^3, about as far from overflow as from losing precision."""

_ALIKE = 8  # Groups that want powers this close share one.
_HALF_POWER, _SINGLE_POWER = 14, 120  # The factors that float16 and float32 hold.
# Within these, a group would not have been rescaled in the first place.
_GROUP_CEILING, _GROUP_FLOOR = ACCUMULATOR_LIMIT / FREE_HEADROOM, SMALLEST / FREE_LOSS
_ROUNDS = 4  # Trouble with weights spreads one layer a round; what is left stays float32.


@dataclass(frozen=True)
class Rescaling:
    """`powers` holds the power of two for each channel of each tensor, in graph order."""

    powers: dict[ir.Value, Array]
    cause: str
    culprit: ir.Value | None
    """The tensor that is out of range; None where the cause lies in weights."""


def plan_rescalings(
    traced: ChannelGraph, peaks: Peaks, references: ReferenceSizes
) -> list[Rescaling]:
    """The powers for each component that is out of range and gains by rescaling."""
    if not traced.channels:
        return []
    groups = _ChannelGroups(traced, peaks, references)
    troubled = np.zeros(groups.count, bool)
    causes: dict[int, tuple[str, ir.Value | None]] = {}
    for value, ids in groups.of.items():
        if value not in peaks:
            continue
        peak, reference = groups.peak_of(value), references[value]
        urgent = range_fault(peak, reference, ceiling(value))
        high = peak * FREE_HEADROOM > ceiling(value)
        low = underflow_loss(peak, reference) > FREE_LOSS
        found = ids[(high | low) & (bool(urgent) | ~groups.pinned[ids])]
        if found.size:
            troubled[found] = True
            size = f"reaches {peak.max():.3g}" if high.any() else f"falls to {peak[low].max():.3g}"
            causes.setdefault(groups.component[value], (f"'{source_name(value)}' {size}", value))

    powers = groups.choose(troubled)
    for _ in range(_ROUNDS):  # Rescaling can push the weights next to it out of range.
        before = troubled.copy()
        for layer in traced.layers.values():
            ends = groups.of[layer.source], groups.of[layer.target]
            if fault := weight_fault(layer, peaks, references, *(powers[ids] for ids in ends)):
                ids = np.concatenate(ends)
                ids = ids[~before[ids] & (np.abs(groups.ideal[ids] - powers[ids]) > _ALIKE / 2)]
                troubled[ids if groups.pinned[ids].all() else ids[~groups.pinned[ids]]] = True
                for value in (layer.source, layer.target):
                    causes.setdefault(groups.component[value], (fault, None))
        if (troubled == before).all():
            break
        powers = groups.choose(troubled)

    rescalings = []
    for number, values in groups.members.items():
        moved = {v: powers[groups.of[v]] for v in values if powers[groups.of[v]].any()}
        if moved and _saves_float32_ops(list(moved), traced, peaks, references):
            rescalings.append(Rescaling(moved, *causes[number]))
    return rescalings


def _saves_float32_ops(
    values: list[ir.Value], traced: ChannelGraph, peaks: Peaks, references: ReferenceSizes
) -> bool:
    """Where a pinned tensor does not fit, the Mul next to it is one more float32 op."""
    unfit = [v for v in values if v in peaks and range_fault(peaks[v], references[v], ceiling(v))]
    added = sum(traced.is_pinned(value) for value in unfit)
    touching = {node for value in unfit for node in (value.producer(), *value.consumers())}
    saved = [node for node in touching if node in traced.layers or node in traced.maps]
    # At an equal count, a Mul in float32 is still cheaper than a layer.
    return not unfit or added < len(saved) + any(node in traced.layers for node in saved)


class _ChannelGroups:
    """Arrays with one entry a group; `of` gives the group of each channel of a tensor."""

    def __init__(self, traced: ChannelGraph, peaks: Peaks, references: ReferenceSizes) -> None:
        self._traced, self._peaks = traced, peaks
        self.of = tie_channels(traced)
        self.count = 1 + max(int(ids.max()) for ids in self.of.values())
        self.component = tie_tensors(traced)
        self.members: dict[int, list[ir.Value]] = {}
        self.pinned = np.zeros(self.count, bool)
        peak, reference = np.zeros(self.count), np.full(self.count, np.inf)
        for value, ids in self.of.items():
            self.members.setdefault(self.component[value], []).append(value)
            self.pinned[ids] |= traced.is_pinned(value)
            np.minimum.at(reference, ids, references[value])
            if value in peaks:
                np.maximum.at(peak, ids, self.peak_of(value))
        reference = np.where(np.isfinite(reference), reference, peak)
        with np.errstate(divide="ignore", invalid="ignore"):
            centre = (np.log2(np.maximum(peak, reference)) + np.log2(reference)) / 2
            self.ideal = np.where(np.isfinite(centre), np.round(_MIDDLE - centre), np.nan)
            self._highest = np.floor(np.log2(_GROUP_CEILING / peak))
            self._lowest = np.ceil(np.log2(_GROUP_FLOOR / reference))

    def peak_of(self, value: ir.Value) -> Array:
        """A layer's sum may be as large as its bias before the two cancel."""
        producer = value.producer()
        layer = None if producer is None else self._traced.layers.get(producer)
        return self._peaks[value] if layer is None else np.maximum(self._peaks[value], layer.bias())

    def choose(self, troubled: Array) -> Array:
        """Powers that bring the troubled groups to the middle of float16's range."""
        powers = np.where(troubled, np.nan_to_num(self.ideal), 0)
        for values in self.members.values():
            ids = np.unique(np.concatenate([self.of[value] for value in values]))
            if not troubled[ids].any():
                continue
            # Channels of one size move together: those quiet so far may be loud on other data.
            movable = ids[troubled[ids] | ~self.pinned[ids]]
            wanted = self.ideal[movable][~np.isnan(self.ideal[movable])]
            if wanted.size and np.ptp(wanted) <= _ALIKE:
                powers[movable] = wanted.min()
            if self.pinned[movable].any():  # Let the Mul at the pin be float16 too.
                held = np.clip(powers[movable], -_HALF_POWER, _HALF_POWER)
                low, high = self._lowest[movable], self._highest[movable]
                if ((low <= held) & (held <= high)).all():
                    powers[movable] = held
        powers = np.where(powers != 0, np.minimum(powers, self._highest), 0)
        return np.asarray(np.clip(powers, -_SINGLE_POWER, _SINGLE_POWER), np.int32)


def tie_channels(traced: ChannelGraph) -> dict[ir.Value, Array]:
    """For each channel of each tensor, the number of the group that must bear one factor."""
    ends = np.cumsum([channels.size for channels in traced.channels.values()])
    ids = dict(zip(traced.channels, np.split(np.arange(ends[-1]), ends[:-1]), strict=True))
    pairs = [np.broadcast_arrays(ids[value], ids[value][0]) for value in traced.uniform]
    for maps in traced.maps.values():
        for mapping in maps:
            sources, targets = (
                ids[mapping.source][mapping.sources],
                ids[mapping.target][mapping.targets],
            )
            if not mapping.paired:
                sources, targets = np.concatenate([sources, targets]), targets[:1]
            pairs.append(np.broadcast_arrays(sources, targets))
    labels = _components(int(ends[-1]), np.concatenate([np.zeros((2, 0), int), *pairs], axis=1))
    return {value: labels[own] for value, own in ids.items()}


def tie_tensors(traced: ChannelGraph) -> dict[ir.Value, int]:
    """For each tensor, the number of the set that factors pass between."""
    ids = {value: number for number, value in enumerate(traced.channels)}
    pairs = [
        (ids[mapping.source], ids[mapping.target])
        for maps in traced.maps.values()
        for mapping in maps
    ]
    labels = _components(len(ids), np.array(pairs, int).reshape(-1, 2).T)
    return dict(zip(ids, labels.tolist(), strict=True))


def _components(count: int, pairs: Array) -> Array:
    """Number the connected components of a graph whose edges are the columns of `pairs`."""
    labels = np.arange(count)
    while ((ends := labels[pairs])[0] != ends[1]).any():
        np.minimum.at(labels, ends.max(axis=0), ends.min(axis=0))
        while (labels != (jumped := labels[labels])).any():
            labels = jumped
    return np.unique(labels, return_inverse=True)[1]
