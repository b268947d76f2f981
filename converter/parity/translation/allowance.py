"""How much of a piece's difference the rounding of its constants can explain."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from normfold.converter.parity.translation.pairs import Pair
from normfold.converter.parity.translation.slices import difference, slice_norms
from normfold.converter.parity.translation.steps import Alter, NodeRun, Piece, Run, is_float
from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.base.types import Array
from normfold.runtime.graph.float16 import SMALLEST
from normfold.runtime.graph.ops import LINEAR, SELECTIONS

_HALF_UNIT, _BFLOAT_UNIT = 2.0**-11, 2.0**-8
_SINGLE_UNIT = 2.0**-21  # Eight roundings of float32: those of folding, and of sums in any order.

# One trial moves each constant by a whole rounding error, where the real one is 0.4 of that on
# average. Three times the largest of 16 is then passed by chance in one slice of ten million.
_TRIALS, _MARGIN = 16, 3.0

# Any rounding can tip a number over to the next code. Trials show how many do where that is
# common, but may see none where it is rare. This is the norm of four such steps.
_TIPPED_STEPS = 2.0

_MASK = 1e4  # What converters put for a mask that float16 cannot hold.
_PASS_BOUND = SELECTIONS | {"Cast", "Concat"}
_EXACT_OPERANDS = ("Equal", "OneHot", "Range", "Resize", "Upsample")
# ONNX Runtime computes these to within a rounding of 1, however small their result.
_ROUGH = ("Erf", "Gelu", "Sigmoid", "Softplus", "Tanh")


def is_mask(array: Any) -> bool:
    """Whether a constant holds a huge negative number, and nothing like it on the other side."""
    return is_float(array) and array.size > 0 and array.min() < -_MASK / 2 < -5 * array.max()


@dataclass(frozen=True)
class Allowance:
    """For the piece of the reference and that of the candidate which end in one pair."""

    pair: Pair
    shape: tuple[int, ...]
    reference: Run
    piece: Piece
    candidate: Run
    twin: Piece
    half: bool
    underflow: float
    """The error that is excused in a number however small."""

    def estimates(
        self, ours: Mapping[ir.Value, Array], theirs: Mapping[ir.Value, Array]
    ) -> Iterator[Array]:
        """Ever larger limits for the `slice_norms` of the difference, the cheapest first.

        `ours` and `theirs` hold tensors that stand in for those of each run.
        """
        fixed: Array = np.zeros(1)
        if linear := _is_one_layer(self.candidate, self.twin):
            bound = self.candidate.replay(self.twin, theirs, self._bound)
            fixed = slice_norms(self.pair.laid_out(bound, self.shape))
            yield fixed
        seen = self.candidate.replay(self.twin, theirs)
        expected = self.reference.replay(self.piece, ours)
        if any(step.op in _ROUGH for step in (*self.piece.steps, *self.twin.steps)):
            fixed = fixed + slice_norms(np.full(self.shape, _SINGLE_UNIT))
        if step := _quantisation_step(self.reference, self.piece):
            fixed = fixed + step * _TIPPED_STEPS

        def moved_candidate(alter: Alter) -> Array:
            moved = difference(self.candidate.replay(self.twin, theirs, alter), seen)
            return slice_norms(self.pair.laid_out(moved, self.shape))

        def moved_reference(alter: Alter) -> Array:
            results = self.reference.replay(self.piece, ours, alter), expected
            return slice_norms(difference(*(self.pair.linked(y, seen.shape) for y in results)))

        largest: Array = np.zeros(1)
        for seed in range(_TRIALS):
            trials = [(moved_candidate, self._jitter(self.candidate, self.twin, seed))] * (
                not linear
            )
            if seed == 1:
                trials.append((moved_reference, self._fitted_to_half))
            elif seed % 4 == 2 or linear:
                trials.append((moved_reference, self._jitter(self.reference, self.piece, seed)))
            for moved, alter in trials:
                try:
                    largest = np.maximum(largest, moved(alter))
                except (NormfoldError, ValueError):  # A size that depends on the numbers changed.
                    continue
            yield fixed + _MARGIN * largest

    def _rounding_error(self, array: Array) -> Array:
        """The most that storing each of the candidate's numbers can have moved it."""
        sizes = np.abs(array, out=np.empty_like(array))
        # Float16 leaves the last 13 bits of a float32 empty. In a few numbers that may be chance.
        bits = np.bitwise_or.reduce(sizes.view(np.uint32), None) if array.itemsize == 4 else 1
        if bits & 0x1FFF or not (self.half or array.size >= 16):
            return np.multiply(sizes, _SINGLE_UNIT, out=sizes)
        brain = self.candidate.program.has_bfloat16 and not bits & 0xFFFF
        sizes *= _BFLOAT_UNIT if brain else _HALF_UNIT
        return np.maximum(sizes, self.underflow, out=sizes)

    def _bound(self, step: NodeRun, arrays: list[Any]) -> tuple[list[Any], None]:
        """Makes a linear layer compute conv(|x|, max(|w|·2⁻¹¹, 2⁻²⁵)), and so for its bias."""
        active = self.candidate.activations
        if step.op not in (*LINEAR, "Add") or active.isdisjoint(step.inputs):
            return arrays, None
        return [
            array
            if value is None
            else np.abs(array)
            if value in active
            else self._rounding_error(array)
            for value, array in zip(step.inputs, arrays, strict=True)
        ], None

    def _jitter(self, run: Run, piece: Piece, seed: int) -> Alter:
        """Moves stored numbers up or down by their rounding error, and inputs by float32's."""
        stored = run is self.candidate

        def moved(step: NodeRun, value: ir.Value | None, array: Any) -> Any:
            if value is None or not is_float(array):
                return array
            if value in piece.sources:
                if (array == np.rint(array)).all():  # Flags, counts and pixels are exact.
                    return array
            elif value in run.makers or step.op in _EXACT_OPERANDS or _is_round(array):
                return array
            elif stored:
                return np.asarray(array + self._rounding_error(array) * _signs(array, seed))
            return np.asarray(array + np.abs(array) * _SINGLE_UNIT * _signs(array, seed))

        def alter(step: NodeRun, arrays: list[Any]) -> tuple[list[Any], dict[str, float]]:
            floats = {}
            if step.op == "Gather" and step.inputs[0] not in run.activations:
                # A table may be most of the model, so only the rows that are read get moved.
                rows, places = np.unique(arrays[1], return_inverse=True)
                table = arrays[0].take(rows, step.node.attributes.get_int("axis", 0))
                arrays = [table, np.reshape(places, arrays[1].shape)]
            for name, number in _float_attributes(step).items():
                if stored and self.half and not _is_round(array := np.array([number], np.float32)):
                    error = max(abs(number) * _HALF_UNIT, self.underflow)
                    floats[name] = number + error * float(_signs(array, seed)[0])
            return [moved(step, v, a) for v, a in zip(step.inputs, arrays, strict=True)], floats

        return alter

    def _fitted_to_half(
        self, step: NodeRun, arrays: list[Any]
    ) -> tuple[list[Any], dict[str, float]]:
        """Softens the reference's masks, and raises the epsilons that float16 would make zero.

        Any converter to float16 must, so an input on which this matters shows nothing against it.
        """

        def fitted(value: ir.Value | None, array: Any) -> Any:
            if value is None or value in self.reference.activations or not is_float(array):
                return array
            if is_mask(array):
                return np.asarray(np.maximum(array, -_MASK))
            tiny = self.half and array.size == 1 and 0 < array.item() < SMALLEST
            return np.full_like(array, SMALLEST) if tiny and step.op != "Mul" else array

        epsilon = _float_attributes(step).get("epsilon", 0)
        floats = {"epsilon": SMALLEST} if self.half and 0 < epsilon < SMALLEST else {}
        return [fitted(v, a) for v, a in zip(step.inputs, arrays, strict=True)], floats


def _is_one_layer(run: Run, piece: Piece) -> bool:
    """Whether a piece is one linear layer with stored weights, its bias and perhaps a ReLU."""
    active = run.active(piece)
    work = [step for step in active if step.op not in _PASS_BOUND]
    if [step.op in LINEAR for step in work] != [True] + [False] * (len(work) - 1):
        return False
    return (
        all(step.op in _PASS_BOUND for step in piece.steps if step not in active)
        and all(
            step.op in (*LINEAR, "Add", "Relu")
            and sum(value in run.activations for value in step.inputs) == 1
            and min(_float_attributes(step).values(), default=1) > 0
            for step in work
        )
        and not any(step.op == "Concat" for step in active if step.position > work[0].position)
    )


def _quantisation_step(run: Run, piece: Piece) -> float:
    """The distance between codes, if a piece ends by rounding to them; else 0."""
    work = [step for step in run.active(piece) if step.op not in SELECTIONS]
    size = 1.0
    if work and work[-1].op == "DequantizeLinear":
        size = float(np.abs(run.read(work.pop().inputs[1])).max())
    kind = work[-1].node.op_type if work else ""
    return size if kind in ("QuantizeLinear", "QGemm") or kind.startswith("QLinear") else 0.0


def _float_attributes(step: NodeRun) -> dict[str, float]:
    attributes = step.node.attributes.values()
    return {a.name: a.as_float() for a in attributes if a.type == ir.AttributeType.FLOAT}


def _is_round(array: Array) -> bool:
    """Whether a constant is a few small whole numbers, such as an exponent or a bound."""
    return array.size <= 4 and bool(((array == np.rint(array)) & (np.abs(array) <= 256)).all())


def _signs(array: Array, seed: int) -> Array:
    """Random signs that depend only on each number, since equal numbers are rounded alike."""
    salt, factor = np.random.default_rng(seed).integers(1 << 32, size=2, dtype=np.uint32)
    bits = np.array(array, np.float32, ndmin=1).view(np.uint32)
    mixed = ((bits & 0x7FFFFFFF) ^ salt) * (factor | 1)
    mixed ^= mixed >> 15
    mixed *= factor | 1
    signs: Array = ((mixed ^ bits) & 0x80000000 | 0x3F800000).view(np.float32)
    return signs.reshape(array.shape)
