"""Finding the few ops whose rounding, with nothing out of range, spoils a model's outputs.

The errors of different ops are nearly independent, so their squares add up. A stretch of the graph
is tried in float16 on its own, and the worst stretch is halved until single ops stand out.
"""

import functools
import math
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from normfold.converter.passes.half.rehearsal import RUINED, Candidate, Rehearsal

Build = Callable[[Collection[ir.Node]], Candidate]
"""Emulates the model in float16, with the given nodes kept in float32."""

Goals = Sequence[tuple[float, float]]
"""Each is a share of the limit to get below, and the share of the ops that is worth keeping for it.
The first that can be met is taken."""

_FEW = 4  # So many ops are always worth keeping.
_SPLITS = 32  # Each costs two trials; this many single out three ops among a thousand.
_PRUNED = 16  # Among more ops than this, one fewer is not worth a trial.
_ATTEMPTS = 3  # Mending the worst runs may leave others that are as bad.


@dataclass(frozen=True)
class RoundingSearch:
    """The nodes to keep in float32, and the worst share of the limit without and with them."""

    nodes: list[ir.Node]
    before: float
    after: float


def find_sensitive(
    nodes: Sequence[ir.Node],
    rehearsal: Rehearsal,
    goals: Goals,
    build: Build,
    make_quick: Callable[[], Build],
) -> RoundingSearch:
    """`nodes` are those that would be float16, in order.

    `build` judges. What `make_quick` returns may round a little differently, and does the search.
    """
    before, hard = rehearsal.worst(build(()))
    best = RoundingSearch([], before, before)
    if before <= goals[0][0]:
        return best
    quick = make_quick()
    for _ in range(_ATTEMPTS):
        kept, goal = _search(nodes, rehearsal.only(hard), before, goals, build, quick)
        if not kept:
            break
        after, worst = rehearsal.worst(build(kept))
        if after < best.after:
            best = RoundingSearch(kept, before, after)
        if after <= max(goal, min(1.2 * goal, goals[-1][0])):  # A little less room will do.
            break
        hard = hard + worst
    return best


def _search(
    nodes: Sequence[ir.Node],
    miss: Callable[[Candidate], float],
    before: float,
    goals: Goals,
    build: Build,
    quick: Build,
) -> tuple[list[ir.Node], float]:
    """The nodes that meet the first goal that its budget allows, and that goal."""

    @functools.cache
    def tried(how: Build, kept: frozenset[ir.Node]) -> float:
        return miss(how(kept))

    # The quick emulation will do, unless it misses what goes wrong in the file.
    judge = quick if tried(quick, frozenset()) > before / 2 else build
    # A few runs on their own are judged beside other sizes than they are among all the runs.
    alone = tried(judge, frozenset())
    factor = before / alone if 0 < alone < RUINED and before < RUINED else 1.0

    def error(kept: Iterable[ir.Node]) -> float:
        return factor * tried(judge, frozenset(kept))

    ranked = _rank(nodes, lambda kept: factor * tried(quick, frozenset(kept)), goals[0][0])
    for goal, share in goals:
        if error(()) <= goal:
            break
        # Aim a little lower: the runs that we do not look at here must pass too.
        aim, budget = 0.9 * goal, max(_FEW, round(share * len(nodes)))
        if error(ranked[:budget]) <= aim:
            kept = _fewest_nodes(ranked[:budget], error, aim)
            return [node for node in nodes if node in kept], goal
    return [], math.inf


def _rank(
    nodes: Sequence[ir.Node], error: Callable[[Iterable[ir.Node]], float], goal: float
) -> list[ir.Node]:
    """The nodes, those that do most harm first."""
    harm = {range(len(nodes)): error(()) ** 2}
    harmless = (min(goal, error(())) / 2) ** 2
    for _ in range(_SPLITS):
        open_ = [stretch for stretch in harm if len(stretch) > 1]
        if sum(harm[stretch] for stretch in open_) <= harmless:
            break
        stretch = max(open_, key=harm.__getitem__)
        del harm[stretch]
        for part in (stretch[: len(stretch) // 2], stretch[len(stretch) // 2 :]):
            harm[part] = error([*nodes[: part.start], *nodes[part.stop :]]) ** 2
    stretches = sorted(harm, key=lambda stretch: -harm[stretch] / max(len(stretch), 1))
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
