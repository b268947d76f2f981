"""Judging the pieces of the reference on one input.

The reference is cut at every paired tensor, and each piece is fed the candidate's own tensors. What
then differs at the end of a piece was made in that piece.
"""

import contextlib
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from normfold.converter.parity.metric import FLOAT16_TOLERANCE, FLOAT32_TOLERANCE
from normfold.converter.parity.translation.allowance import Allowance
from normfold.converter.parity.translation.inputs import Stimulus
from normfold.converter.parity.translation.pairs import Pair, TensorPairs
from normfold.converter.parity.translation.slices import Gap, measure
from normfold.converter.parity.translation.steps import (
    Piece,
    Run,
    SteppedModel,
    is_float,
    is_numeric,
)
from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.base.types import Array
from normfold.runtime.graph.float16 import LARGEST, SMALLEST
from normfold.runtime.graph.ops import LINEAR, MOVES_DATA, NORMS

_HALF_FLOOR = 2.0**-10  # Two roundings of a factor.
_ROUNDED_FLOOR = 4e-3  # Eight roundings of a result, all of the worst kind.
_NOISE = 2.0**-20  # Float32's, as a share of the tensor's usual slice.
_FAINT = 2.0**-12  # Many values of a tensor of this size are subnormal in float16.
_HUGE = 1e15  # Float32 cannot square much more, so two spellings of one formula part ways.
_HOPELESS = 30  # Further trials do not raise an allowance this many times.
_CHAOTIC = 0.5  # Where rounding moves a tensor by this share, any slice of it may be next.
_MOST_WIDENINGS = 24
_MOST_WIDENED_FAULTS = 3  # After these the verdict is long clear, and the rest are only listed.
_FEW_WIDENINGS = 6  # For a lone difference, which only a norm or a softmax nearby can take out.

# What these ops do not pass on of a difference is gone for every input. Others, such as a ReLU or a
# sigmoid, may only be hiding it on this one.
_TRANSPARENT = (LINEAR | MOVES_DATA | NORMS) | set(
    "Add AveragePool Cast Div GlobalAveragePool LogSoftmax Mul Neg Pow ReduceMean ReduceSum "
    "Softmax Sqrt Sub Sum".split()
)


@dataclass(frozen=True)
class Standard:
    """What pieces are held to. `tolerances` holds the user's, for each tensor that has one.

    With `rounding` the candidate's activations are rounded, and only whole tensors are judged.
    """

    half: bool
    tolerances: Mapping[ir.Value, float]
    rounding: bool = False

    @property
    def floor(self) -> float:
        return _ROUNDED_FLOOR if self.rounding else _HALF_FLOOR if self.half else FLOAT32_TOLERANCE


@dataclass(frozen=True)
class Outcome:
    """The error made in a piece and its limit, relative to the slice that is nearest to failing.

    A piece is `shown` if its numbers are close. One may agree and yet show nothing: on an input
    that it cannot take, or where rounding alone would swamp it.
    """

    agrees: bool
    shown: bool
    error: float = math.nan
    limit: float = math.nan
    faint: bool = False
    """Whether it differs only where it is next to nothing."""
    depth: int = 0
    """That of the wider piece that it had to be judged in."""

    @property
    def swamped(self) -> bool:
        return self.agrees and not self.shown and self.error > 0


def _law(run: Run, value: ir.Value) -> tuple[object, ...]:
    """The distribution that a random tensor is drawn from, as far as the node's form tells it."""
    step = run.makers.get(run.root(value), run.makers[value])
    if step.op == "Less" and (drawn := step.inputs[0]) is not None and drawn in run.drawn:
        kind, *numbers = _law(run, drawn)  # A uniform draw below a chance spells Bernoulli.
        return "Bernoulli" if kind == "RandomUniform" else step.op, *numbers
    if step.op == "Dropout":
        ratio = run.read(step.inputs[1]) if step.inputs[1] not in run.activations else None
        return step.op, f"{0.5 if ratio is None else float(ratio.item()):.2g}"
    defaults = {"mean": 0.0, "scale": 1.0, "low": 0.0, "high": 1.0}
    settings = (step.node.attributes.get_float(name, usual) for name, usual in defaults.items())
    return step.op.removesuffix("Like"), *(f"{number:.2g}" for number in settings)


class Pieces:
    def __init__(
        self,
        reference: SteppedModel,
        actual: Run,
        pairs: TensorPairs,
        stimulus: Stimulus,
        standard: Standard,
    ) -> None:
        self.actual, self.stimulus, self.standard = actual, stimulus, standard
        self.pairs: TensorPairs = {}
        """Those that hold on this input, in the reference's order."""
        self.misshapen: dict[ir.Value, tuple[int, ...]] = {}
        """The shape of each output whose counterpart is of another size."""
        self.misdrawn: list[ir.Value] = []
        """The random tensors that the candidate draws from another distribution."""
        self._survivors: set[ir.Value] = set()
        self.gaps: dict[ir.Value, Gap] = {}

        def visit(run: Run, value: ir.Value, array: Array) -> Array:
            pair = pairs.get(value)
            if pair is None or not is_numeric(theirs := actual.read(pair.candidate)):
                return array
            if not pair.fits(theirs, array.shape):
                if value in reference.outputs.values():
                    self.misshapen[value] = array.shape
                return array
            self.pairs[value] = pair
            if value in run.drawn:
                self.misdrawn += [value] * (_law(run, value) != _law(actual, pair.candidate))
            elif array.size:
                self.gaps[value] = self._gap(pair, theirs, array)
            return pair.to_reference(theirs, array)

        self.run = reference.run(stimulus.reference, visit, pairs)
        for value in reference.outputs.values():
            if value not in self.run.makers and is_numeric(array := self.run.read(value)):
                visit(self.run, value, array)  # A constant, or an input handed straight back.
        self.outcomes = {value: self._judge(value, gap) for value, gap in self.gaps.items()}

    def _gap(self, pair: Pair, theirs: Array, ours: Array) -> Gap:
        seen, expected = pair.laid_out(theirs, ours.shape), pair.linked(ours, theirs.shape)
        return measure(seen, expected, lenient=self.stimulus.extreme)

    def piece(self, value: ir.Value, without: Collection[ir.Value] = ()) -> Piece:
        return self.run.piece(value, self.pairs.keys() - without if without else self.pairs)

    def counterpart(self, value: ir.Value) -> ir.Value | None:
        """The candidate's tensor for a paired one, or its input for the reference's."""
        if value in self.pairs:
            return self.pairs[value].candidate
        name = self.stimulus.partners.get(str(value.name))
        return next((other for other in self.actual.program.inputs if other.name == name), None)

    def twin(self, piece: Piece) -> Piece:
        """The candidate's steps between the counterparts of a piece's sources and result."""
        starts = {self.pairs[value].candidate for value in piece.sources if value in self.pairs}
        first = min(map(self.actual.position, starts), default=-1)
        if any(value not in self.pairs for value in piece.sources):
            first = -1
        earlier = {
            p.candidate for p in self.pairs.values() if self.actual.position(p.candidate) < first
        }
        return self.actual.piece(self.pairs[piece.result].candidate, starts | earlier)

    def retry(
        self,
        piece: Piece,
        ours: Mapping[ir.Value, Array] | None = None,
        theirs: Mapping[ir.Value, Array] | None = None,
    ) -> Outcome:
        """Judge a piece of any width, perhaps with other tensors for some of its sources."""
        pair = self.pairs[piece.result]
        expected = self.run.replay(piece, ours)
        seen = self.actual.read(pair.candidate)
        if theirs:
            seen = self.actual.replay(self.twin(piece), theirs)
        if not pair.fits(seen, expected.shape):
            return Outcome(False, False, math.inf, 0.0)
        if not expected.size:
            return Outcome(True, False)
        return self._judge(piece.result, self._gap(pair, seen, expected), piece, ours, theirs)

    def _judge(
        self,
        value: ir.Value,
        gap: Gap,
        piece: Piece | None = None,
        ours: Mapping[ir.Value, Array] | None = None,
        theirs: Mapping[ir.Value, Array] | None = None,
    ) -> Outcome:
        standard, tolerance = self.standard, self.standard.tolerances.get(value, 0.0)
        judged = slice(1 if standard.rounding else None)
        floor = 0.0 if gap.whole_numbers else standard.floor
        noise = 0.0 if gap.whole_numbers else _NOISE
        base = np.maximum(
            floor * gap.size + noise * gap.usual, tolerance * np.maximum(gap.size, gap.usual)
        )
        error, limit = gap.error[judged], base[judged]
        if (error > limit).any():
            piece = piece or self.piece(value)
            if self._cannot_tell(piece, gap):
                return Outcome(True, False)
            # Weights may lose digits below float16's range, but not so many that a tensor is lost.
            lost = gap.relative > FLOAT16_TOLERANCE and self.stimulus.scale == 1
            underflow = 0.0 if standard.rounding or lost else SMALLEST / 2
            models = self.run, piece, self.actual, self.twin(piece)
            allowance = Allowance(self.pairs[value], gap.shape, *models, standard.half, underflow)
            for count, estimate in enumerate(allowance.estimates(ours or {}, theirs or {})):
                limit = (base + estimate)[judged]
                if count and estimate[0] > _CHAOTIC * gap.size[0]:
                    limit = np.maximum(limit, estimate[0])
                if (error <= limit).all() or (count >= 3 and error[0] > _HOPELESS * limit[0]):
                    break
        agrees = bool((error <= limit).all())
        worst = int(np.argmax(np.where(error > 0, error / limit, 0)))
        size = gap.size[worst] or gap.usual[worst] or 1.0
        shown = agrees and gap.finite and gap.relative <= max(FLOAT16_TOLERANCE, tolerance)
        faint = bool((error <= np.maximum(limit, floor * gap.usual[judged])).all())
        faint |= standard.half and bool(gap.size[0] < _FAINT * math.sqrt(math.prod(gap.shape)))
        return Outcome(agrees, shown, float(error[worst] / size), float(limit[worst] / size), faint)

    def _cannot_tell(self, piece: Piece, gap: Gap) -> bool:
        """Whether a piece was fed numbers out of range, or drawn by the reference alone."""
        if any(value in self.run.drawn and value not in self.pairs for value in piece.sources):
            return True
        arrays = filter(is_float, map(self.run.read, piece.sources))
        peak = np.max([np.abs(array).max(initial=0) for array in arrays], initial=0)
        if not self.stimulus.extreme:
            return not math.isfinite(peak) or (peak > _HUGE and self.stimulus.generated)
        return not max(peak, gap.usual[0] / math.sqrt(math.prod(gap.shape))) <= (
            LARGEST if self.standard.half else _HUGE
        )

    def faults(self, shown: Collection[ir.Value], every: bool) -> list[ir.Value]:
        """The first piece, or `every` one, whose difference survives being widened.

        Where a wider piece agrees, its outcome replaces those of the pieces in it. Swamped pieces
        are widened too, unless another input has `shown` them.
        """
        differing = {value for value, outcome in self.outcomes.items() if not outcome.agrees}
        faults: list[ir.Value] = []
        for value in self.outcomes:
            outcome = self.outcomes[value]
            if outcome.agrees and (not outcome.swamped or value in shown):
                continue
            wider = {}
            if value not in self._survivors:
                with contextlib.suppress(NormfoldError):
                    wider = self._widened(value, differing) or self._widened_back(value)
            self.outcomes |= wider
            if not wider and not outcome.agrees:
                faults.append(value)
                self._survivors.add(value)
                if len(faults) == _MOST_WIDENED_FAULTS:
                    self._survivors |= differing
                if not every:
                    break
        return faults

    def _widened(self, first: ir.Value, differing: set[ir.Value]) -> dict[ir.Value, Outcome]:
        """Drop the cut at a tensor, and at those after it, until the next pieces agree. Returns
        their outcomes, or nothing if they never do.

        It is not enough that a ReLU hides a difference on this input. It must be undone by a second
        one, as a moved scale is, or be too faint to matter, or pass only through transparent ops.
        """
        outcome, outputs = self.outcomes[first], self.run.program.outputs.values()
        excused = (
            outcome.faint or outcome.agrees or self.standard.rounding or not self.pairs[first].sure
        )
        later = {
            value for value in differing if self.run.position(value) > self.run.position(first)
        }
        dropped = {first}
        for _ in range(_MOST_WIDENINGS if excused or later else _FEW_WIDENINGS):
            if not dropped.isdisjoint(outputs):
                break
            readers, hiding = self._readers(dropped)
            if hiding and not excused and not later:
                break
            found = {value: self.retry(self.piece(value, dropped)) for value in readers}
            if failing := {
                value for value, wide in found.items() if not wide.agrees or wide.swamped
            }:
                dropped |= failing
                continue
            if hiding and not excused and later.isdisjoint([*dropped, *found]):
                break
            shown = all(wide.shown for wide in found.values())
            depth = max((self.piece(value, dropped).depth for value in found), default=0)
            found |= dict.fromkeys(dropped, Outcome(True, shown))
            return {value: replace(wide, depth=depth) for value, wide in found.items()}
        return {}

    def _readers(self, dropped: set[ir.Value]) -> tuple[list[ir.Value], bool]:
        """The next paired tensors after some, and whether an op between may hide a difference."""
        reached, readers, hiding = set(dropped), [], False
        for value, step in self.run.makers.items():
            if value in self.run.activations and not reached.isdisjoint(step.inputs):
                hiding |= step.op not in _TRANSPARENT
                if value in self.gaps and value not in dropped:
                    readers.append(value)
                elif value not in self.pairs:
                    reached.add(value)
        return readers, hiding

    def _widened_back(self, value: ir.Value) -> dict[ir.Value, Outcome]:
        """A source may be paired with a tensor that is only nearly its counterpart."""
        if self.outcomes[value].agrees or self.standard.rounding:
            return {}
        inexact = {
            source
            for source in self.piece(value).sources
            if source in self.gaps and self.gaps[source].error[0] > 0
            if source.name != self.pairs[source].candidate.name and self.outcomes[source].agrees
        }
        if inexact and (outcome := self.retry(self.piece(value, inexact))).shown:
            return {value: outcome}
        return {}
