"""Finding the few ops whose rounding, with nothing out of range, spoils a model's outputs.

The errors of different ops are nearly independent, so their squares add up. A stretch of the graph
is tried in float16 on its own, and the worst stretch is halved until single ops stand out.
"""

import functools
import heapq
import math
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from normfold.converter.parity.metric import FLOAT16_TOLERANCE, Tally
from normfold.converter.passes.half.measure import as_single
from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.base.types import Runner, Tensors
from normfold.runtime.samples.batching import Batch

Build = Callable[[Collection[ir.Node]], Runner]
"""Emulates the model in float16, with the given nodes kept in float32."""

# Each goal is an error to get below, and the share of the ops that is worth keeping for it. The
# first leaves room for data that we have not seen; the last only just passes.
_GOALS = ((FLOAT16_TOLERANCE / 2, 0.1), (FLOAT16_TOLERANCE * 0.9, 0.5))
_FEW = 4  # So many ops are always worth keeping.
_SPLITS = 32  # Each costs two trials; this many single out three ops among a thousand.
_PRUNED = 16  # Among more ops than this, one fewer is not worth a trial.
_WORST_RUNS, _ATTEMPTS = 2, 3  # Every trial repeats these runs, so each attempt adds only a few.
_RUINED = 1e3  # Stands for NaN and infinity, so that errors can still be added and sorted.


@dataclass(frozen=True)
class RoundingSearch:
    """The nodes to keep in float32, and the worst error on the samples without and with them."""

    nodes: list[ir.Node]
    before: float
    after: float


@dataclass(frozen=True)
class _Run:
    batch: Batch
    expected: Tensors

    def error(self, run: Runner) -> float:
        try:
            return _difference(run(as_single(self.batch.feeds)), self.expected, self.batch)
        except NormfoldError:  # A size that depends on the data has changed.
            return _RUINED


def find_sensitive(
    nodes: Sequence[ir.Node],
    reference: Runner,
    batches: Iterable[Batch],
    build: Build,
    quick: Build,
) -> RoundingSearch:
    """`nodes` are those that would be float16, in order. `batches` is gone through repeatedly.

    `build` judges. `quick` may round a little differently, and only ranks the nodes.
    """
    before, worst = _worst_runs(reference, build(()), batches)
    best, hard = RoundingSearch([], before, before), worst
    for _ in range(_ATTEMPTS):  # Mending the worst samples may leave others that are as bad.
        if best.after <= _GOALS[0][0]:
            break
        kept, goal = _search(nodes, hard, build, quick)
        if not kept:
            break
        after, worst = _worst_runs(reference, build(kept), batches)
        if after < best.after:
            best = RoundingSearch(kept, before, after)
        if after <= goal:
            break
        hard = hard + worst
    return best


def _difference(actual: Tensors, expected: Tensors, batch: Batch) -> float:
    errors = [0.0]
    for name in expected.keys() & actual.keys():  # Core ML renames an output that is an input.
        tally = Tally(name)
        tally.add(actual[name], expected[name], 0, batch.count, batch.size)
        errors.append(_RUINED if tally.problem else min(tally.error, _RUINED))
    return max(errors)


def _worst_runs(
    reference: Runner, candidate: Runner, batches: Iterable[Batch]
) -> tuple[float, list[_Run]]:
    worst: list[tuple[float, _Run]] = []
    for batch in batches:
        run = _Run(batch, reference(as_single(batch.feeds)))
        if _difference(run.expected, run.expected, batch) == 0:  # NaN in the source is not ours.
            scored = [*worst, (run.error(candidate), run)]
            worst = heapq.nlargest(_WORST_RUNS, scored, key=lambda pair: pair[0])
    return max((error for error, _ in worst), default=0.0), [run for _, run in worst]


def _search(
    nodes: Sequence[ir.Node], runs: list[_Run], build: Build, quick: Build
) -> tuple[list[ir.Node], float]:
    """The nodes that meet the strictest goal within its budget, and that goal."""

    @functools.cache
    def tried(how: Build, kept: frozenset[ir.Node]) -> float:
        emulation = how(kept)
        return max(run.error(emulation) for run in runs)

    def error(kept: Iterable[ir.Node]) -> float:
        return tried(build, frozenset(kept))

    ranked = _rank(nodes, lambda kept: tried(quick, frozenset(kept)))
    for goal, share in _GOALS:
        if error(()) <= goal:
            break
        # Aim a little lower: the samples that we do not look at here must pass too.
        aim, budget = 0.9 * goal, max(_FEW, round(share * len(nodes)))
        if error(ranked[:budget]) <= aim:
            kept = _fewest_nodes(ranked[:budget], error, aim)
            return [node for node in nodes if node in kept], goal
    return [], math.inf


def _rank(nodes: Sequence[ir.Node], error: Callable[[Iterable[ir.Node]], float]) -> list[ir.Node]:
    """The nodes, those that do most harm first."""
    harm = {range(len(nodes)): error(()) ** 2}
    harmless = (min(_GOALS[0][0], error(())) / 2) ** 2
    for _ in range(_SPLITS):
        open_ = [stretch for stretch in harm if len(stretch) > 1]
        if sum(harm[stretch] for stretch in open_) <= harmless:
            break
        stretch = max(open_, key=harm.__getitem__)
        del harm[stretch]
        for part in (stretch[: len(stretch) // 2], stretch[len(stretch) // 2 :]):
            harm[part] = error([*nodes[: part.start], *nodes[part.stop :]]) ** 2
    stretches = sorted(harm, key=lambda stretch: -harm[stretch] / len(stretch))
    return [nodes[index] for stretch in stretches for index in stretch]


def _fewest_nodes(
    ranked: list[ir.Node], error: Callable[[list[ir.Node]], float], aim: float
) -> list[ir.Node]:
    """The shortest start of the list that meets the aim, less any node that it can do without."""
    low, high = 0, len(ranked)
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if error(ranked[:middle]) <= aim else (middle, high)
    kept = ranked[:high]
    for node in reversed(kept[:-1] if high <= _PRUNED else []):
        if error(fewer := [other for other in kept if other is not node]) <= aim:
            kept = fewer
    return kept
