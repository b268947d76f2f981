"""Comparing two models layer by layer, and finding the first that really diverges."""

import bisect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from normfold.converter.parity.causes import Evidence, diagnose
from normfold.converter.parity.comparison import Subject
from normfold.converter.parity.metric import FLOAT32_TOLERANCE
from normfold.converter.parity.probe import FORCED, Probe, Record, typical
from normfold.converter.parity.results import Divergence, LayerParity
from normfold.converter.parity.tensors import Pair, activations, floats, pair_tensors, segment
from normfold.converter.parity.trials import Trials
from normfold.runtime.base.types import Array, Progress, Runner, Tensors
from normfold.runtime.engines.ort import exact_runner
from normfold.runtime.graph.interface import TensorSpec
from normfold.runtime.graph.values import label
from normfold.runtime.samples.batching import plan

MOST_TRIALS = 24
_HALF_FLOOR = 4e-3  # Eight float16 roundings, all of the worst kind.
_FAINT = 2.0**-12  # Most values of a tensor with such a peak are subnormal in float16.

Measure = Callable[[list[Pair]], list[Record]]


@dataclass(frozen=True)
class Layers:
    layers: list[LayerParity]
    first_divergence: Divergence | None
    notes: list[str]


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
    probe = Probe(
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

    def measure(pairs: list[Pair]) -> list[Record]:
        probe.cut(pairs, example)
        paired = dict.fromkeys(pair.reference for pair in pairs)
        records = [Record(pair, segment(ours[pair.reference], paired)[1]) for pair in pairs]
        for done, index in enumerate(chosen, 1):
            with np.errstate(all="ignore"):
                probe.measure(records, trials[index], index, floor)
            if progress is not None:
                progress(done, len(chosen))
        return records

    records = _without_wrong_guesses(measure(pairs), measure, floor)
    notes = []
    if half:
        paired = len(records)
        records = _without_harmless_underflow(records, measure, floor, ours)
        if dropped := paired - len(records):
            notes.append(
                f"Left out {dropped} of the tensors as too faint for float16, or to matter."
            )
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


def _without_wrong_guesses(records: list[Record], measure: Measure, floor: float) -> list[Record]:
    """A wrong guess shows as two errors that cancel. It was one if they go when it does."""
    if not (suspects := _suspects(records, floor)):
        return records
    pairs = [record.pair for record in records]
    without = measure([pair for pair in pairs if pair.reference not in suspects])
    failing = {record.pair.reference for record in without if record.diverges(floor)}
    wrong = {name for name, readers in suspects.items() if failing.isdisjoint(readers)}
    keep = [pair for pair in pairs if pair.reference not in wrong]
    return without if len(wrong) == len(suspects) else measure(keep)


def _without_harmless_underflow(
    records: list[Record], measure: Measure, floor: float, ours: dict[str, ir.Value]
) -> list[Record]:
    """A faint tensor, as after a tiny layer scale, may lose all its digits and change nothing.

    It counts only if a tensor after it diverges once the two are judged as one piece.
    """
    faint = {
        record.pair.reference
        for record in records
        if record.peaks[1] < _FAINT and not ours[record.pair.reference].is_graph_output()
    }
    if not any(record.diverges(floor) and record.pair.reference in faint for record in records):
        return records
    pairs = [record.pair for record in records]
    without = measure([pair for pair in pairs if pair.reference not in faint])
    ends = dict.fromkeys(record.pair.reference for record in without)
    spoilt = (segment(ours[r.pair.reference], ends)[0] for r in without if r.diverges(floor))
    harmful = faint & {value.name for nodes in spoilt for node in nodes for value in node.outputs}
    keep = [pair for pair in pairs if pair.reference not in faint - harmful]
    return measure(keep) if harmful else without


def _suspects(records: list[Record], floor: float) -> dict[str, set[str]]:
    """Guessed pairs that diverge along with the next paired tensors, and those tensors."""
    failing = [record for record in records if record.diverges(floor)]
    found: dict[str, set[str]] = {}
    for record in failing:
        readers = {r.pair.reference for r in failing if record.pair.reference in r.frontier}
        if record.pair.guessed and readers and record.frontier.isdisjoint(found):
            found[record.pair.reference] = readers
    return found


def _row(record: Record, ours: dict[str, ir.Value], floor: float) -> LayerParity:
    node = ours[record.pair.reference].producer()
    assert node is not None
    return LayerParity(
        label(node),
        node.op_type,
        record.pair.reference,
        record.pair.candidate,
        record.total / typical(record.sizes),
        record.local_error,
        record.limit(floor),
        record.diverges(floor),
        *record.peaks,
    )


def _evidence(
    probe: Probe,
    culprit: Record,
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
        evidence.seen.append(feeds[pair.reference + FORCED])
        if not evidence.actual:
            evidence.actual = floats(actual, (str(v.name) for node in twins for v in node.outputs))
        if math.prod(evidence.seen[0].shape[2:]) >= 16:
            break  # One run has enough values in each channel.
    return evidence
