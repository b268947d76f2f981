"""Which parts of the reference the inputs so far have shown to be right, and which not."""

import onnx_ir as ir

from normfold.converter.parity.translation.examiner import Examiner
from normfold.converter.parity.translation.pieces import Pieces
from normfold.runtime.graph.values import label

# Each further layer in a piece spreads a fault in one channel over all of them.
_DEEPEST = 3


class Coverage:
    def __init__(self, examiner: Examiner) -> None:
        self._examiner = examiner
        self.shown: set[ir.Value] = set()
        """The tensors at the ends of the pieces that were shown to agree."""
        self.outputs_compared = False
        self.swept: set[ir.Node] = set()
        self.woken: set[ir.Value] = set()
        self.unswept: list[ir.Node] = []
        self._proved: set[ir.Node] = set()
        self._doubts: dict[ir.Node, str] = {}
        self._arms: set[tuple[ir.Node, bool]] = set()
        self._choices: dict[ir.Node, None] = {}

    def add(self, pieces: Pieces) -> None:
        run, outputs = pieces.run, self._examiner.outputs
        self._arms.update(run.arms.items())
        self._choices.update(dict.fromkeys(n for n in run.arms if n.inputs[0] in run.activations))
        for value in [*pieces.pairs, *outputs]:
            if value in run.drawn:
                continue
            piece, outcome = pieces.piece(value), pieces.outcomes.get(value)
            nodes = [step.node for step in run.active(piece)]
            blank = value in outputs and value in pieces.gaps and pieces.gaps[value].is_blank
            self.outputs_compared |= value in outputs and outcome is not None and outcome.shown
            if outcome is None or blank or not (outcome.shown or outcome.swamped):
                doubt = "no input gives '{}' numbers that can be compared"
                if any(
                    source in run.drawn and source not in pieces.pairs for source in piece.sources
                ):
                    doubt = "only the reference draws random numbers for '{}'"
            elif outcome.swamped:
                doubt = "rounding the weights alone would swamp '{}'"
            elif (depth := max(piece.depth, outcome.depth)) > _DEEPEST:
                doubt = f"no tensors could be paired in the {depth} layers up to '{{}}'"
            else:
                self.shown.add(value)
                self._proved.update(nodes)
                continue
            for node in nodes:
                self._doubts.setdefault(node, doubt.format(label(nodes[-1])))

    def doubt(self) -> str | None:
        """Why the models have not been shown to agree everywhere."""
        examiner, c = self._examiner, self._examiner.comparison
        if missing := [spec.name for spec, other in c.interfaces.outputs if other is None]:
            return f"the candidate has no output '{missing[0]}'"
        for node, doubt in self._doubts.items():
            if node not in self._proved:
                return doubt
        # An arm that cannot run at the only size that the candidate takes has nothing to show.
        static = all(spec.is_static for spec in c.candidate.session.inputs)
        reached = examiner.reference.entered if static else self._arms
        for node in self._choices:
            if not {(node, True), (node, False)} <= reached:
                return f"no input reaches both arms of '{label(node)}'"
        for node in self.unswept:
            if node not in self.swept:
                return f"not every row of the table in '{label(node)}' could be looked up"
        return None if self.shown else "no output holds numbers that can be compared"
