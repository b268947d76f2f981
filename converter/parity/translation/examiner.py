"""The two models opened up, ready to be compared piece by piece on any input."""

from collections.abc import Hashable
from dataclasses import replace
from functools import cached_property

import onnx_ir as ir

from normfold.converter.parity.comparison import Comparison
from normfold.converter.parity.translation.inputs import Stimulus
from normfold.converter.parity.translation.pairing import pair_tensors
from normfold.converter.parity.translation.pairs import Pair, TensorPairs
from normfold.converter.parity.translation.pieces import Pieces, Standard
from normfold.converter.parity.translation.steps import Run, SteppedModel
from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.graph.walk import backward_slice, subgraphs


class CandidateError(NormfoldError):
    """The candidate fails on an input that it claims to take, and on which the reference runs."""


class Examiner:
    def __init__(self, comparison: Comparison) -> None:
        self.comparison = c = comparison
        self.reference, self.candidate = (
            SteppedModel(c.reference.model),
            SteppedModel(c.candidate.model),
        )
        self.outputs: TensorPairs = {}
        for spec, other in c.interfaces.outputs:
            if other is not None:
                value = self.reference.outputs[spec.name]
                self.outputs[value] = Pair(value, self.candidate.outputs[other.name])
        self._standard = Standard(c.half, self._tolerances())
        self._pairings: dict[Hashable, TensorPairs] = {}

    @cached_property
    def _rounded(self) -> SteppedModel:
        return SteppedModel(self.comparison.candidate.model, rounding=True)

    def pieces(self, stimulus: Stimulus, rounding: bool = False) -> Pieces:
        """Raises a NormfoldError where the reference does not run, or either cannot be opened."""
        actual = self._run_candidate(stimulus)
        route = self.reference.run(stimulus.reference).arms if self.reference.branches else {}
        shapes = (array.shape for array in stimulus.reference.values())
        key = (*shapes, *route.items(), *actual.arms.items())
        pairs = self._pairings.get(key) or pair_tensors(
            self.reference, stimulus.reference, actual, self.outputs
        )
        found = pairs
        if rounding:
            del actual
            values = self._rounded.values | self._rounded.outputs
            pairs = {v: replace(p, candidate=values[p.candidate.name]) for v, p in pairs.items()}
            actual = self._rounded.run(
                stimulus.candidate, keep={p.candidate for p in pairs.values()}
            )
        standard = replace(self._standard, rounding=rounding)
        try:
            pieces = Pieces(self.reference, actual, pairs, stimulus, standard)
        except NormfoldError:  # The reference may have been handed an index that it cannot use.
            outputs = {value: pairs[value] for value in self.outputs}
            return Pieces(self.reference, actual, outputs, stimulus, standard)
        if all(gap.finite for gap in pieces.gaps.values()):  # NaN pairs with nothing.
            self._pairings[key] = found
        return pieces

    def _run_candidate(self, stimulus: Stimulus) -> Run:
        try:
            return self.candidate.run(stimulus.candidate, keep=None)
        except NormfoldError:
            self.reference.run(stimulus.reference)
            try:
                self.comparison.candidate.session.run(stimulus.candidate)
            except NormfoldError as error:
                raise CandidateError(str(error)) from error
            raise

    def _tolerances(self) -> dict[ir.Value, float]:
        """For each tensor, the least of the user's tolerances for the outputs that it feeds."""
        given, nodes = self.comparison.tolerances, list(self.reference.model.graph)
        found: dict[ir.Value, float] = {}
        for output in self.outputs if given else ():
            limit = given.get(str(output.name), given.get("", 0.0))
            for node in backward_slice(nodes, [output]):
                inner = [part for body in subgraphs(node) for part in body.all_nodes()]
                for value in (value for part in (node, *inner) for value in part.outputs):
                    found[value] = min(found.get(value, limit), limit)
        return found
