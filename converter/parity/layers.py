"""Telling the error that a layer makes from the error that it inherits.

The reference is cut at every paired tensor, and each piece is fed the candidate's own tensors. What
then differs at the end of a piece was made in that piece.
"""

import bisect
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import onnx_ir as ir

from normfold.converter.parity.causes import Evidence, diagnose
from normfold.converter.parity.jitter import jittered
from normfold.converter.parity.metric import FLOAT32_TOLERANCE, squeezed
from normfold.converter.parity.results import Divergence, LayerParity
from normfold.converter.parity.tensors import Pair, activations, floats, pair_tensors, segment
from normfold.converter.parity.trials import Subject, Trial, Trials
from normfold.runtime.batching import plan
from normfold.runtime.emulation import widen
from normfold.runtime.graphs import label
from normfold.runtime.interface import Array, Tensors, TensorSpec
from normfold.runtime.ort import Runner, exact_runner
from normfold.runtime.session import Progress

MOST_TRIALS = 24
_HALF_FLOOR = 4e-3  # Eight float16 roundings, all of the worst kind.
_NOISE_MARGIN = 10
_FORCED = "#candidate"


@dataclass(frozen=True)
class Layers:
    layers: list[LayerParity]
    first_divergence: Divergence | None
    notes: list[str]


@dataclass
class _Record:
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
        return self.local / _typical(self.forced_sizes) if self.forced_sizes else math.nan

    def limit(self, floor: float) -> float:
        return max(floor, _NOISE_MARGIN * self.noise / _typical(self.forced_sizes))

    def diverges(self, floor: float) -> bool:
        return self.local_error > self.limit(floor)


def _typical(sizes: Sequence[float]) -> float:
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


class _Probe:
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
            forced = ir.Value(name=name + _FORCED, type=ir.TensorType(dtype))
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
            feeds[pair.reference + _FORCED] = pair.to_reference(theirs, own) if alike else own
        return expected, actual, feeds

    def measure(self, records: list[_Record], trial: Trial, index: int, floor: float) -> None:
        expected, actual, feeds = self.run(trial)
        local = self.pieces(feeds)
        spoilt, doubtful = set(), []
        for record in records:
            pair = record.pair
            name, seen = pair.reference, feeds[pair.reference + _FORCED]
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
                if math.isfinite(gap) and gap > floor * min(size, _typical(record.forced_sizes)):
                    doubtful.append(record)
        if doubtful:
            moved = self.jittered_pieces(feeds)
            for record in doubtful:
                noise = _gap(moved[record.pair.reference], local[record.pair.reference])
                record.noise = max(record.noise, noise if math.isfinite(noise) else 0.0)


def _any_batch(run: Runner, specs: Sequence[TensorSpec]) -> Runner:
    """Let a candidate with a fixed batch size take the reference's."""

    def rebatched(feeds: Tensors) -> dict[str, Array]:
        runs = plan(specs, feeds, None)
        results = [run(batch.feeds) for batch in runs]
        if len(runs) == 1 and runs.count >= runs.size:
            return results[0]
        joined = {n: np.concatenate([np.atleast_1d(r[n]) for r in results]) for n in results[0]}
        return {
            n: a[: len(a) * runs.count // (len(runs) * (runs.size or 1))] for n, a in joined.items()
        }

    return rebatched


def compare_layers(
    reference: Subject,
    candidate: Subject,
    trials: Trials,
    worst_samples: Sequence[int],
    half: bool,
    tolerance: float | None,
    progress: Progress | None,
) -> Layers:
    ours, theirs = activations(reference.model.graph), activations(candidate.model.graph)
    probe = _Probe(
        reference.model,
        exact_runner(reference.model, extra_outputs=list(ours)),
        _any_batch(
            exact_runner(candidate.model, rounding=True, extra_outputs=list(theirs)),
            candidate.session.inputs,
        ),
        half,
    )
    inputs, outputs = (
        {other.name: spec.name for spec, other in pairs if other is not None}
        for pairs in (trials.interfaces.inputs, trials.interfaces.outputs)
    )
    spread = np.linspace(0, len(trials) - 1, min(len(trials), MOST_TRIALS)).astype(int).tolist()
    worst = [bisect.bisect_right(trials.firsts, sample) - 1 for sample in worst_samples]
    chosen = sorted({*spread, *worst})
    floor = _HALF_FLOOR if half else FLOAT32_TOLERANCE
    floor = floor if tolerance is None else tolerance

    first = trials[0]
    example = probe.whole(first.reference)
    pairs = pair_tensors(
        reference.model, candidate.model, example, probe.candidate(first.candidate), inputs, outputs
    )
    example = {name: array.ravel()[:0].copy() for name, array in floats(example, ours).items()}

    def measure(pairs: list[Pair]) -> list[_Record]:
        probe.cut(pairs, example)
        paired = dict.fromkeys(pair.reference for pair in pairs)
        records = [_Record(pair, segment(ours[pair.reference], paired)[1]) for pair in pairs]
        for done, index in enumerate(chosen, 1):
            with np.errstate(all="ignore"):
                probe.measure(records, trials[index], index, floor)
            if progress is not None:
                progress(done, len(chosen))
        return records

    records = measure(pairs)
    if suspects := _suspects(records, floor):
        # A wrong guess shows as two errors that cancel. It was one if they go when it does.
        without = measure([pair for pair in pairs if pair.reference not in suspects])
        failing = {record.pair.reference for record in without if record.diverges(floor)}
        wrong = {name for name, readers in suspects.items() if failing.isdisjoint(readers)}
        keep = [pair for pair in pairs if pair.reference not in wrong]
        records = without if len(wrong) == len(suspects) else measure(keep)

    notes = []
    if len(chosen) < len(trials):
        notes.append(f"Layers were compared on {len(chosen)} of the runs, the worst included.")
    if not candidate.session.emulated and candidate.session.engine.startswith("Core ML"):
        notes.append("Layers are emulated; only the outputs come from Core ML itself.")
    if 10 * len(records) < len(ours) and len(ours) > 20:
        notes.append(f"Only {len(records)} of the reference's {len(ours)} tensors could be paired.")
    culprit = next((record for record in records if record.diverges(floor)), None)
    divergence = None
    if culprit is not None:
        evidence = _evidence(probe, culprit, ours, theirs, trials, chosen)
        divergence = diagnose(evidence, culprit.local_error, half)
    return Layers([_row(record, ours, floor) for record in records], divergence, notes)


def _suspects(records: list[_Record], floor: float) -> dict[str, set[str]]:
    """Guessed pairs that diverge along with the next paired tensors, and those tensors."""
    failing = [record for record in records if record.diverges(floor)]
    found: dict[str, set[str]] = {}
    for record in failing:
        readers = {r.pair.reference for r in failing if record.pair.reference in r.frontier}
        if record.pair.guessed and readers and record.frontier.isdisjoint(found):
            found[record.pair.reference] = readers
    return found


def _row(record: _Record, ours: dict[str, ir.Value], floor: float) -> LayerParity:
    node = ours[record.pair.reference].producer()
    assert node is not None
    return LayerParity(
        label(node),
        node.op_type,
        record.pair.reference,
        record.pair.candidate,
        record.total / _typical(record.sizes),
        record.local_error,
        record.limit(floor),
        record.diverges(floor),
        *record.peaks,
    )


def _evidence(
    probe: _Probe,
    culprit: _Record,
    ours: dict[str, ir.Value],
    theirs: dict[str, ir.Value],
    trials: Trials,
    chosen: list[int],
) -> Evidence:
    """The diverging piece of each model, with its tensors on the worst trial and a few more."""
    pair = culprit.pair
    nodes = segment(ours[pair.reference], dict.fromkeys(p.reference for p in probe.pairs))[0]
    twins = segment(theirs[pair.candidate], dict.fromkeys(p.candidate for p in probe.pairs))[0]
    inner = [str(v.name) for node in nodes for v in node.outputs if v.name in ours]
    pieces = exact_runner(probe.model, extra_outputs=inner)
    evidence = Evidence(
        [node for node in nodes if node.outputs[0].name in ours or node is nodes[0]],
        [node for node in twins if node.outputs[0].name in theirs or node is twins[0]],
        pair.reference,
    )
    for index in [culprit.worst_trial, *(i for i in chosen[:8] if i != culprit.worst_trial)]:
        _, actual, feeds = probe.run(trials[index])
        evidence.expected.append(floats(pieces(feeds), inner))
        evidence.seen.append(feeds[pair.reference + _FORCED])
        if not evidence.actual:
            evidence.actual = floats(actual, (str(v.name) for node in twins for v in node.outputs))
        if math.prod(evidence.seen[0].shape[2:]) >= 16:
            break  # One run has enough values in each channel.
    return evidence
