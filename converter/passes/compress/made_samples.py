"""Samples made from a model's norms: noise is moved until each norm sees its own statistics."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from normfold.converter.passes.canonical.canonicalise import canonicalise
from normfold.converter.passes.compress.norm_moments import MomentGradients, telling_norms
from normfold.converter.passes.half.arithmetic import total_operations
from normfold.converter.passes.half.channel_graph import trace
from normfold.converter.passes.half.estimate import norm_statistics
from normfold.converter.passes.half.operands import index_arithmetic
from normfold.converter.passes.half.probes import (
    Feeds,
    Probes,
    check_feeds,
    fitting_preprocessings,
    is_picture,
    make_probes,
)
from normfold.converter.passes.half.scales import input_scales
from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.base.types import Array
from normfold.runtime.graph.dtypes import TO_FLOAT32, retype
from normfold.runtime.graph.interface import TensorSpec, input_specs
from normfold.runtime.graph.shapes import Shapes, with_sizes
from normfold.runtime.graph.values import fixed_shape
from normfold.runtime.samples.batching import Batch, plan
from normfold.runtime.samples.fitting import channel_axis

_STEPS, _RATE = 30, 0.25  # Of Adam. The rate is in deviations of the input, and falls to nothing.
_DECAYS = (0.5, 0.9)
_WORK = 4e10  # Operations in a pass over all samples, as far as the two bounds allow.
_NUMBER = 150  # What it costs to hold one number of a tensor, in operations.
_FEWEST, _MOST = 16, 96
_HELD_OUT = 4  # One in so many.
_SHIFTS = 4  # Each picture calibrates so many times, shifted and mirrored.
_FREE_SIDE = 224
_VECTOR_ROWS = 32  # In a run, where samples are so small that the call costs more than they do.


@dataclass(frozen=True)
class MadeSamples:
    """`sides` has the axes of height and width of each input that is a picture."""

    fit: Sequence[Batch]
    held_out: Sequence[Batch]
    sides: dict[str, tuple[int, int]]

    @property
    def variants(self) -> int:
        return len(self.fit) * (_SHIFTS if self.sides else 1)

    def variant(self, index: int) -> Batch:
        turn, place = divmod(index, len(self.fit))
        feeds, rng = dict(self.fit[place].feeds), np.random.default_rng(index)
        for name, axes in self.sides.items() if turn else ():
            shifts = [rng.integers(feeds[name].shape[axis]) for axis in axes]
            moved = np.roll(feeds[name], shifts, axes)
            feeds[name] = np.ascontiguousarray(np.flip(moved, axes[1]) if turn % 2 else moved)
        return replace(self.fit[place], feeds=feeds)


def make_samples(model: ir.Model, shapes: Shapes) -> MadeSamples | None:
    """None where the norms say too little of the data, or no gradient leads to them."""
    model = model.clone()
    retype(model, TO_FLOAT32)
    if not telling_norms(model.graph) or (probes := _probes(model, shapes)) is None:
        return None
    specs = probes.specs
    pictures = [spec for spec in specs if is_picture(spec)]
    moved = [s for s in specs if probes.is_signal(s) or (s in pictures and s.dtype == np.uint8)]
    try:
        canonicalise(model, {name: array.shape for name, array in probes.draw(0).items()})
        numbers = sum(math.prod(fixed_shape(y) or ()) for n in model.graph for y in n.outputs)
        cost = total_operations(model.graph) + _NUMBER * numbers
        count = int(np.clip(_WORK / cost, _FEWEST, _MOST))
        gradients = MomentGradients(model, [spec.name for spec in moved])
        runs = [probes.draw(turn) for turn in range(count)]
        _optimise(gradients, runs, moved)
    except NormfoldError:
        return None
    if not all(np.isfinite(run[spec.name]).all() for run in runs for spec in moved):
        return None
    batches = [plan(specs, feeds, None).batch(0) for feeds in runs]
    sides = {s.name: (1, 2) if channel_axis(s) == -1 else (2, 3) for s in pictures}
    return MadeSamples(batches[count // _HELD_OUT :], batches[: count // _HELD_OUT], sides)


def _probes(model: ir.Model, shapes: Shapes) -> Probes | None:
    """What makes the starting points."""
    specs = [with_sizes(spec, shapes.get(spec.name)) for spec in input_specs(model)]
    usual = {spec.name: shape for spec in specs if (shape := _usual_shape(spec)) is not None}
    noise = check_feeds(model, {**shapes, **usual}) or check_feeds(model, shapes)
    if not noise:
        return None
    scales = input_scales(trace(model.graph, index_arithmetic(model.graph)), norm_statistics(model))
    by_name = {str(value.name): scale for value, scale in scales.items()}
    return make_probes(model, noise, by_name, fitting_preprocessings(model))


def _usual_shape(spec: TensorSpec) -> list[int] | None:
    """For a picture or a vector of free size. In a tiny picture, padding would set the moments."""
    if spec.shape is None or spec.is_static or not (is_picture(spec) or len(spec.shape) == 2):
        return None
    if len(spec.shape) == 2:
        return [_VECTOR_ROWS, spec.shape[1]] if isinstance(spec.shape[1], int) else None
    free = [1, *[_FREE_SIDE] * (len(spec.shape) - 1)]
    return [n if isinstance(n, int) else usual for n, usual in zip(spec.shape, free, strict=True)]


def _optimise(gradients: MomentGradients, runs: list[Feeds], moved: Sequence[TensorSpec]) -> None:
    """Adam, in place. The moments are those of all runs together, each as it was last seen."""
    sizes = {s.name: float(np.mean([run[s.name].std() for run in runs])) or 1.0 for s in moved}
    bounds = {spec.name: _bounds(spec, [run[spec.name] for run in runs]) for spec in moved}
    for run in runs:
        run.update({name: run[name].astype(np.float32) for name in sizes})
    means, squares = ([{n: np.zeros_like(run[n]) for n in sizes} for run in runs] for _ in range(2))
    moments = np.stack([gradients.run(run, None)[0] for run in runs])
    for step in range(1, _STEPS + 1):
        rate = _RATE * min(1, 2 * (1 - (step - 1) / _STEPS))
        rate *= (1 - _DECAYS[1] ** step) ** 0.5 / (1 - _DECAYS[0] ** step)
        for index, (run, mean, square) in enumerate(zip(runs, means, squares, strict=True)):
            moments[index], slopes = gradients.run(run, moments.mean(axis=0))
            for name, slope in slopes.items():
                mean[name] += (1 - _DECAYS[0]) * (slope - mean[name])
                square[name] += (1 - _DECAYS[1]) * (slope * slope - square[name])
                change = rate * sizes[name] * mean[name] / (np.sqrt(square[name]) + 1e-20)
                run[name] = np.clip(run[name] - change, *bounds[name])
    for run in runs:
        for spec in (spec for spec in moved if spec.image or spec.dtype == np.uint8):
            run[spec.name] = np.rint(run[spec.name]).astype(spec.dtype)


def _bounds(spec: TensorSpec, starts: list[Array]) -> tuple[float, float]:
    """Pictures start out with all of their range, from black to white."""
    if spec.image or spec.dtype == np.uint8:
        return 0.0, 255.0
    if not is_picture(spec):
        return -np.inf, np.inf
    return min(float(x.min()) for x in starts), max(float(x.max()) for x in starts)
