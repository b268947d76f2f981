"""What the samples make of each tensor, gathered one run at a time."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from normfold.converter.passes.half.channel_axis import WHOLE, ChannelAxis
from normfold.runtime.base.types import Array
from normfold.runtime.engines.ort import exact_runner
from normfold.runtime.graph.values import maker, op
from normfold.runtime.samples.batching import Batch

_BINS = 1024

# Below these, an activation is within 5e-4 of the value that it tends to.
_FLAT_BELOW = {"Gelu": -4.0, "HardSwish": -3.0, "Relu": 0.0, "Sigmoid": -10.0}


@dataclass(frozen=True)
class ChannelSpread:
    """One number a channel in each field. `low` is at most 0, and `high` at least 0.

    `echo` is the lower of the peaks that each half of the runs reached, as a share of the higher.
    """

    low: Array
    high: Array
    mean: Array
    variance: Array
    echo: Array

    @property
    def peak(self) -> Array:
        return np.asarray(np.maximum(self.high, -self.low))


def measure_spreads(
    model: ir.Model, channels: Mapping[ir.Value, ChannelAxis], batches: Iterable[Batch]
) -> dict[ir.Value, ChannelSpread]:
    """Leaves out a tensor that is ever infinite or NaN, or always empty."""
    ends = {value: np.zeros((2, 2, own.size)) for value, own in channels.items()}
    sums = {value: np.zeros((3, own.size)) for value, own in channels.items()}
    with np.errstate(all="ignore"):
        for turn, value, planes in _observe(model, channels, batches):
            low, high = ends[value][:, turn % 2]
            np.minimum(low, planes.min(axis=(0, 2)), out=low)
            np.maximum(high, planes.max(axis=(0, 2)), out=high)
            sums[value][0] += planes[:, 0].size
            sums[value][1] += planes.sum(axis=(0, 2))
            sums[value][2] += np.einsum("ncp,ncp->c", planes, planes)
    found = {}
    for value, (count, total, squares) in sums.items():
        if count[0] and np.isfinite(squares).all():
            (lows, highs), mean = ends[value], total / count
            variance, peaks = np.maximum(squares / count - mean**2, 0), np.maximum(highs, -lows)
            echo = peaks.min(axis=0) / np.where(peaks.any(axis=0), peaks.max(axis=0), 1)
            found[value] = ChannelSpread(lows.min(axis=0), highs.max(axis=0), mean, variance, echo)
    return found


@dataclass(frozen=True)
class Histogram:
    """Of the numbers other than 0, which any grid holds. The bins span `low` to `high`."""

    low: float
    high: float
    counts: Array

    @property
    def centres(self) -> Array:
        return self.low + (np.arange(_BINS) + 0.5) * (self.high - self.low) / _BINS


def measure_histograms(
    model: ir.Model,
    channels: Mapping[ir.Value, ChannelAxis],
    spreads: Mapping[ir.Value, ChannelSpread],
    factors: Mapping[ir.Value, Array],
    batches: Iterable[Batch],
) -> dict[ir.Value, Histogram]:
    """Of each tensor in `factors`, with those on its channels."""
    found = {}
    for value, factor in factors.items():
        low, high = (spreads[value].low * factor).min(), (spreads[value].high * factor).max()
        found[value] = Histogram(float(low), float(high), np.zeros(_BINS))
    for _, value, planes in _observe(model, {value: channels[value] for value in found}, batches):
        low, high, counts = found[value].low, found[value].high, found[value].counts
        if (per_unit := _BINS / (high - low or np.inf)) == 0:
            continue
        places = planes * (factors[value] * per_unit).astype(np.float32)[:, None]
        places -= np.float32(low * per_unit)
        np.clip(places, 0, _BINS - 1, out=places)
        counts += np.bincount(places.astype(np.intp).ravel(), minlength=_BINS)
        zero = min(int(-np.float32(low * per_unit)), _BINS - 1)
        counts[zero] -= np.count_nonzero(planes == 0)
    return found


def _observe(
    model: ir.Model, channels: Mapping[ir.Value, ChannelAxis], batches: Iterable[Batch]
) -> Iterator[tuple[int, ir.Value, Array]]:
    """Each tensor of each numbered run, shaped (before, channels, after)."""
    run = exact_runner(model, extra_outputs=[str(value.name) for value in channels])
    floors = {value: _flat_below(value) for value in channels}
    for turn, batch in enumerate(batches):
        tensors = {**batch.feeds, **run(batch.feeds)}
        for value, own in channels.items():
            if (array := tensors.pop(str(value.name))).size:
                array = array if (floor := floors[value]) is None else np.maximum(array, floor)
                after = array.size if own == WHOLE else int(np.prod(array.shape[own.axis :][1:]))
                yield turn, value, array.reshape(-1, own.size, after)


def _flat_below(value: ir.Value) -> float | None:
    """A number such that all lower ones mean the same to the tensor's readers."""
    gates = {}
    for node in value.consumers():
        if op(node) in _FLAT_BELOW:
            gates[node] = _FLAT_BELOW[node.op_type]
        elif op(node) == "HardSigmoid" and (slope := node.attributes.get_float("alpha", 0.2)) > 0:
            gates[node] = -node.attributes.get_float("beta", 0.5) / slope
    for node in value.consumers():
        gated = op(node) == "Mul" and any(maker(x) in gates for x in node.inputs)
        if not (node in gates or gated):
            return None
    return min(*gates.values(), 0.0) if gates and not value.is_graph_output() else None
