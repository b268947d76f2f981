"""Telling the error that a layer makes from the error that it inherits.

The reference is cut at every paired tensor, and each piece is fed the candidate's own tensors. What
then differs at the end of a piece was made in that piece.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import onnx_ir as ir

from normfold.converter.parity.jitter import jittered
from normfold.converter.parity.metric import squeezed
from normfold.converter.parity.tensors import Pair, activations
from normfold.converter.parity.trials import Trial
from normfold.runtime.base.types import Array, Runner, Tensors
from normfold.runtime.engines.emulation import widen
from normfold.runtime.engines.ort import exact_runner

FORCED = "#candidate"
_NOISE_MARGIN = 10


@dataclass
class Record:
    """Norms of one pair's tensors: the worst differences of any trial, and the sizes of each."""

    pair: Pair
    frontier: set[str]
    sizes: list[float] = field(default_factory=list)
    forced_sizes: list[float] = field(default_factory=list)
    total: float = 0.0
    local: float = 0.0
    noise: float = 0.0
    worst_trial: int = 0
    peaks: tuple[float, float] = (0.0, 0.0)

    @property
    def local_error(self) -> float:
        return self.local / typical(self.forced_sizes) if self.forced_sizes else math.nan

    def limit(self, floor: float) -> float:
        return max(floor, _NOISE_MARGIN * self.noise / typical(self.forced_sizes))

    def diverges(self, floor: float) -> bool:
        return self.local_error > self.limit(floor)


def typical(sizes: Sequence[float]) -> float:
    return (math.hypot(*sizes) / math.sqrt(len(sizes)) if sizes else 0.0) or 1.0


def _norm(array: Array) -> float:
    """Over the finite elements, without overflow or underflow of the squares."""
    size = float(np.linalg.norm(array.ravel()))
    if 1e-15 < size < 1e18:
        return size
    return float(np.linalg.norm(array[np.isfinite(array)].astype(np.float64)))


def _gap(candidate: Array, reference: Array) -> float:
    """‖candidate − reference‖, infinite where only one of them is finite."""
    difference = candidate - reference
    if math.isfinite(size := float(np.linalg.norm(difference.ravel()))) and size > 1e-15:
        return size
    same = (candidate == reference) | (np.isnan(candidate) & np.isnan(reference))
    return _norm(difference[~same]) if np.isfinite(difference[~same]).all() else math.inf


def _peak(array: Array) -> float:
    top = max(float(array.max()), -float(array.min()))
    return top if math.isfinite(top) else math.inf


class Probe:
    """The two models, opened up at a list of paired tensors."""

    def __init__(self, reference: ir.Model, whole: Runner, candidate: Runner, half: bool) -> None:
        self.reference, self.whole, self.candidate, self.half = reference, whole, candidate, half
        self.pairs: list[Pair] = []

    def cut(self, pairs: list[Pair], example: Tensors) -> None:
        self.pairs = pairs
        self.model = self.reference.clone()
        widen(self.model)
        values = activations(self.model.graph)
        for name in (pair.reference for pair in pairs):
            dtype = ir.DataType.from_numpy(example[name].dtype)
            forced = ir.Value(name=name + FORCED, type=ir.TensorType(dtype))
            self.model.graph.inputs.append(forced)
            for node, index in list(values[name].uses()):
                node.replace_input_with(index, forced)
        self.pieces = exact_runner(self.model, extra_outputs=[pair.reference for pair in pairs])
        self.__dict__.pop("jittered_pieces", None)

    @cached_property
    def jittered_pieces(self) -> Runner:
        names = [pair.reference for pair in self.pairs]
        return exact_runner(jittered(self.model, self.half), extra_outputs=names)

    def run(self, trial: Trial) -> tuple[Tensors, Tensors, dict[str, Array]]:
        """The reference's tensors, the candidate's, and the feeds of the cut reference."""
        expected, actual = self.whole(trial.reference), self.candidate(trial.candidate)
        feeds = dict(trial.reference)
        for pair in self.pairs:
            own, theirs = expected[pair.reference], actual[pair.candidate]
            alike = squeezed(own.shape) == squeezed(theirs.shape)  # Some shapes depend on the data.
            feeds[pair.reference + FORCED] = pair.to_reference(theirs, own) if alike else own
        return expected, actual, feeds

    def measure(self, records: list[Record], trial: Trial, index: int, floor: float) -> None:
        expected, actual, feeds = self.run(trial)
        local = self.pieces(feeds)
        spoilt, doubtful = set(), []
        for record in records:
            pair = record.pair
            name, seen = pair.reference, feeds[pair.reference + FORCED]
            if not seen.size or seen.shape != local[name].shape:
                continue
            peaks = _peak(expected[name]), _peak(actual[pair.candidate])
            record.peaks = max(record.peaks[0], peaks[0]), max(record.peaks[1], peaks[1])
            record.sizes.append(_norm(expected[name]))
            record.total = max(record.total, _gap(seen, expected[name]))
            if math.isinf(peaks[1]) and math.isfinite(peaks[0]):
                spoilt.add(name)
            if not spoilt.isdisjoint(record.frontier):
                continue
            size, gap = _norm(local[name]), _gap(seen, local[name])
            if pair.link is not None and gap > floor * size:
                # Undoing a large shift magnifies rounding that is harmless where it stands.
                theirs = actual[pair.candidate]
                redone = local[name].reshape(theirs.shape) * pair.link.scale + pair.link.shift
                if pair.link.shift.any():
                    gap = min(gap, size * _gap(theirs, redone) / (_norm(redone) or 1.0))
            record.forced_sizes.append(size)
            if gap > record.local:
                record.local, record.worst_trial = gap, index
                if math.isfinite(gap) and gap > floor * min(size, typical(record.forced_sizes)):
                    doubtful.append(record)
        if doubtful:
            moved = self.jittered_pieces(feeds)
            for record in doubtful:
                noise = _gap(moved[record.pair.reference], local[record.pair.reference])
                record.noise = max(record.noise, noise if math.isfinite(noise) else 0.0)
