"""Finding the tensors that two models share. Names propose pairs, and values decide.

A wrong pair cannot hide a fault: if every piece of the reference takes the candidate's tensors to
the candidate's next one, the outputs agree, wherever the cuts are.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
import onnx_ir as ir

from normfold.converter.parity.translation.allowance import is_mask
from normfold.converter.parity.translation.pairs import Pair, TensorPairs
from normfold.converter.parity.translation.steps import Piece, Run, SteppedModel, is_numeric
from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.base.types import Array, Tensors
from normfold.runtime.graph import lineage
from normfold.runtime.graph.ops import MOVES_DATA

Shape = tuple[int, ...]

_SKETCH = 256  # Elements that stand for a tensor; the first few of them rule most others out.
_GLANCE = 24
_CLOSE, _TIGHT = 0.15, 0.02  # Unrelated tensors are about 0.6 apart, rounded weights make 0.002.
_ROUNDS = 5  # Each gets past one more place where the models differ grossly.
_REACH, _LOOK_AHEAD = 24, 5  # Steps searched past such a place, and run to confirm a guess.
_FOLDED = ("Add", "BatchNormalization", "Div", "Mul", "Sub")  # Into the layer before them.
_MASK_CARRIERS = MOVES_DATA | {"Add", "Cast", "Max", "Min", "Mul", "Sub", "Where"}


@lru_cache(maxsize=256)
def _picks(size: int) -> Array:
    return np.random.default_rng(0).choice(size, min(size, _SKETCH), replace=False)


def _sketch(array: Array) -> Array:
    return np.asarray(array.flat[_picks(array.size)], np.float64)


def _differences(sketch: Array, others: Array) -> Array:
    """Element by element, from 0 to 1; NaN where neither is a number other than zero."""
    faint = 1e-3 * np.median(
        np.abs(sketch[np.isfinite(sketch)]) if np.isfinite(sketch).any() else 0
    )
    sizes = np.abs(sketch) + np.abs(others)
    ratios = np.nan_to_num(np.abs(sketch - others) / (sizes + faint), nan=1.0)
    return np.where((sizes == 0) | ~np.isfinite(sketch), np.nan, ratios)


def _distance(sketch: Array, others: Array, unknown: float = math.inf) -> Array:
    """The mean difference, which one spoilt channel or a few huge numbers do not upset."""
    differences = _differences(sketch, others)
    count = np.sum(~np.isnan(differences), axis=-1)
    return np.where(count > 0, np.nansum(differences, axis=-1) / np.maximum(count, 1), unknown)


def _orders(candidate: Shape, reference: Shape) -> Iterator[tuple[int, ...] | None]:
    """The layouts in which a tensor of one shape could hold the numbers of the other."""
    yield None
    theirs, ours = ([size for size in shape if size != 1] for shape in (candidate, reference))
    if sorted(theirs) == sorted(ours) and len(ours) <= 5:
        orders = itertools.islice(itertools.permutations(range(len(ours))), 1, None)
        yield from (order for order in orders if [theirs[axis] for axis in order] == ours)


@dataclass(frozen=True)
class _Match:
    pair: Pair
    distance: float
    named: bool = False


class _Matcher:
    """Looks up tensors of the reference among those of one run of the candidate."""

    def __init__(self, reference: SteppedModel, actual: Run) -> None:
        self.actual = actual
        self._by_size: dict[int, list[ir.Value]] = defaultdict(list)
        self._tables: dict[Shape, tuple[list[tuple[ir.Value, tuple[int, ...] | None]], Array]] = {}
        self._namesakes: TensorPairs = {}
        links = lineage.recorded(actual.program.model) or {}
        own_links = lineage.recorded(reference.model) or {}
        for value in actual.makers:
            array = actual.arrays.get(value)
            if value not in actual.activations or array is None or not is_numeric(array):
                continue
            self._by_size[array.size].append(value)
            link = links.get(str(value.name))
            source = str(value.name) if link is None else link.source
            # Two conversions of one source may have changed a tensor each in its own way.
            if source in reference.values and source not in own_links:
                self._namesakes[reference.values[source]] = Pair(
                    reference.values[source], value, link
                )

    def namesake(self, value: ir.Value, array: Array) -> Pair | None:
        pair = self._namesakes.get(value)
        return pair if pair and pair.fits(self.actual.arrays[pair.candidate], array.shape) else None

    def distance(self, pair: Pair, array: Array) -> float:
        theirs = self.actual.read(pair.candidate)
        if not (array.size and is_numeric(theirs) and pair.fits(theirs, array.shape)):
            return math.inf
        ours = _sketch(pair.linked(array, theirs.shape))
        return float(_distance(ours, _sketch(pair.laid_out(theirs, array.shape)), unknown=0))

    def matches(self, value: ir.Value, array: Array) -> list[_Match]:
        """The namesake, however far, and the closest of the others."""
        found = []
        if (pair := self.namesake(value, array)) is not None:
            found.append(_Match(pair, self.distance(pair, array), named=True))
        sketch = _sketch(array)
        if array.size not in self._by_size or (array.size != 1 and len(np.unique(sketch)) < 2):
            return found
        options, table = self._table(array.shape)
        near = np.flatnonzero(_distance(sketch[:_GLANCE], table[:, :_GLANCE], 0) < 3 * _CLOSE)
        distances = _distance(sketch, table[near])
        close = _CLOSE if array.size >= 4 else _TIGHT  # So few numbers are close by chance.
        for index in np.flatnonzero(distances <= min(close, 3 * distances.min(initial=1) + 1e-6)):
            other, order = options[near[index]]
            differences = _differences(sketch, table[near[index]])
            sure = np.sum(differences < _TIGHT / 4) > 0.6 * np.sum(~np.isnan(differences))
            pair = Pair(value, other, order=order, sure=bool(sure) and array.size >= 4)
            found.append(_Match(pair, float(distances[index])))
        return found

    def _table(self, shape: Shape) -> tuple[list[tuple[ir.Value, tuple[int, ...] | None]], Array]:
        if shape not in self._tables:
            options, sketches = [], []
            for value in self._by_size[math.prod(shape)]:
                array = self.actual.arrays[value]
                for order in _orders(array.shape, shape):
                    options.append((value, order))
                    sketches.append(_sketch(array.squeeze().transpose(order) if order else array))
            self._tables[shape] = options, np.stack(sketches)
        return self._tables[shape]


def pair_tensors(
    reference: SteppedModel, feeds: Tensors, actual: Run, outputs: TensorPairs
) -> TensorPairs:
    """The `outputs`, and the inner pairs that a run of each model on the same input shows."""
    matcher = _Matcher(reference, actual)
    pinned: TensorPairs = {}
    pairs: TensorPairs = {}
    namesakes: list[Pair] = []
    for turn in range(_ROUNDS):
        try:
            run, matches, distances = _survey(reference, feeds, matcher, pairs, outputs | pinned)
        except NormfoldError:
            if not turn:
                raise
            break
        forced, pairs = pairs, _assign(run, actual, matches, outputs | pinned)
        namesakes = [match.pair for match in matches if match.named]
        distances |= {m.pair.reference: m.distance for m in matches if _chosen(m.pair, pairs)}
        loose = [
            v for v in run.makers if v in pairs and v not in pinned and distances.get(v, 0) > _TIGHT
        ]
        named = {pair.reference for pair in namesakes if _chosen(pair, pairs)}
        if all(value in named and distances[value] <= _CLOSE for value in loose):
            break
        if turn and (resumed := _resume(run, matcher, forced, pairs, loose)) is not None:
            pinned[resumed.reference] = pairs[resumed.reference] = resumed
        elif pairs.keys() == forced.keys():
            break
    taken = {pair.candidate for pair in pairs.values()}
    return {pair.reference: pair for pair in namesakes if pair.candidate not in taken} | pairs


def _chosen(pair: Pair, pairs: TensorPairs) -> bool:
    chosen = pairs.get(pair.reference)
    return chosen is not None and (chosen.candidate, chosen.order) == (pair.candidate, pair.order)


def _survey(
    reference: SteppedModel,
    feeds: Tensors,
    matcher: _Matcher,
    forced: TensorPairs,
    fixed: TensorPairs,
) -> tuple[Run, list[_Match], dict[ir.Value, float]]:
    """Run the reference on the candidate's `forced` tensors: the matches, and how far the `fixed`
    pairs are apart."""
    matches: list[_Match] = []
    distances, masked = {}, set[ir.Value]()
    draws = iter(matcher.actual.drawn)

    def visit(run: Run, value: ir.Value, array: Array) -> Array:
        pair = forced.get(value)
        if value in run.drawn:
            pair = Pair(value, twin) if (twin := next(draws, None)) else None
            matches.extend([_Match(pair, 0.0)] if pair else [])
        elif value in fixed:
            distances[value] = matcher.distance(fixed[value], array)
        elif _holds_mask(run, value, array, masked):
            masked.add(value)  # Any large number will do for a mask, so its effect is compared.
        elif value in run.activations and array.size:
            found = matcher.matches(value, array)
            matches.extend(match for match in found if match.named or not run.is_view(value))
        theirs = None if pair is None else matcher.actual.read(pair.candidate)
        if pair is None or theirs is None or not is_numeric(theirs):
            return array
        return pair.to_reference(theirs, array) if pair.fits(theirs, array.shape) else array

    return reference.run(feeds, visit, forced), matches, distances


def _holds_mask(run: Run, value: ir.Value, array: Array, masked: set[ir.Value]) -> bool:
    step = run.makers[value]
    if step.op not in _MASK_CARRIERS:
        return False
    constants = (run.read(v) for v in step.inputs if v is not None and v not in run.activations)
    if masked.isdisjoint(step.inputs) and not any(map(is_mask, constants)):
        return False
    return array.dtype.kind == "f"


def _assign(run: Run, actual: Run, matches: list[_Match], fixed: TensorPairs) -> TensorPairs:
    """The closest first. Other tools give a folded layer the name of its old output, so a namesake
    gives way to a tensor that is clearly closer."""

    def score(match: _Match) -> float:
        ours, theirs = run.makers[match.pair.reference], actual.makers[match.pair.candidate]
        handicap = 1 if match.named else 4 if ours.op == theirs.op else 5
        return (match.distance + 1e-7) * (handicap + actual.is_view(match.pair.candidate) / 2)

    pairs = dict(fixed)
    taken = {pair.candidate for pair in pairs.values()}
    roots = set(map(actual.root, taken))
    for match in sorted((match for match in matches if match.distance <= _CLOSE), key=score):
        pair, root = match.pair, actual.root(match.pair.candidate)
        if pair.reference in pairs or pair.candidate in taken:
            continue
        if match.named or root not in roots or pair.reference in run.drawn:
            pairs[pair.reference] = pair
            taken.add(pair.candidate)
            roots.add(root)
    return pairs


def _resume(
    run: Run, matcher: _Matcher, forced: TensorPairs, pairs: TensorPairs, loose: list[ir.Value]
) -> Pair | None:
    """Past a gross difference no values agree. Find the first pair of tensors there such that,
    with one in place of the other, the next steps agree again."""
    actual, taken = matcher.actual, {pair.candidate for pair in pairs.values()}
    cuts = {value for value in forced if value in run.arrays and value in pairs}
    for end in loose[:3]:
        piece, twin = run.piece(end, cuts), actual.piece(pairs[end].candidate, taken)
        steps = [s for s in run.active(piece) if not run.is_view(s.outputs[0])]
        last = steps[: _REACH + _LOOK_AHEAD][-1].position if steps else -1
        start = replace(piece, steps=[step for step in piece.steps if step.position <= last])
        ours = {v: a for v, a in run.retrace(start) if v in run.activations and is_numeric(a)}
        theirs = [v for step in actual.active(twin) for v in step.outputs if not actual.is_view(v)]
        for other in [v for v in theirs if v not in taken and v in actual.arrays][:_LOOK_AHEAD]:
            found = None
            for value in [v for v in ours if v not in pairs and not run.is_view(v)][:_REACH]:
                if found is not None and run.makers[value].op not in _FOLDED:
                    break
                guesses = _guesses(matcher, value, ours[value], other)
                found = next((g for g in guesses if _confirms(run, matcher, start, ours, g)), found)
            if found is not None:
                return found
    return None


def _guesses(matcher: _Matcher, value: ir.Value, array: Array, other: ir.Value) -> Iterator[Pair]:
    theirs = matcher.actual.arrays[other]
    if (namesake := matcher.namesake(value, array)) and namesake.candidate is other:
        yield namesake
    elif is_numeric(theirs) and (theirs.size, theirs.dtype.kind) == (array.size, array.dtype.kind):
        orders = _orders(theirs.shape, array.shape)
        yield from (Pair(value, other, order=order) for order in orders)


def _confirms(
    run: Run, matcher: _Matcher, piece: Piece, ours: Mapping[ir.Value, Array], guess: Pair
) -> bool:
    actual, changed, steps = matcher.actual, {guess.reference}, []
    for step in piece.steps:
        if not changed.isdisjoint(step.inputs):
            changed.update(step.outputs)
            steps.append(step)
    given = {value: array for value, array in ours.items() if value not in changed}
    given[guess.reference] = guess.to_reference(
        actual.arrays[guess.candidate], ours[guess.reference]
    )
    after = run.retrace(replace(piece, steps=steps), given)
    results = ((v, a) for v, a in after if is_numeric(a) and a.size > 3 and not run.is_view(v))
    try:
        return any(
            match.distance < _TIGHT / 2
            and actual.position(actual.root(match.pair.candidate))
            > actual.position(guess.candidate)
            for value, array in itertools.islice(results, _LOOK_AHEAD)
            for match in matcher.matches(value, array)
        )
    except NormfoldError:
        return False
