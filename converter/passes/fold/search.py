"""Searching backward or forward from a scaler for layers that absorb all of it.

A fold is planned first, as a list of changes, and applied only if no part of it is refused.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from normfold.converter.passes.fold.affine import Affine, Refusal
from normfold.converter.passes.fold.commute import (
    COMMUTING,
    commute,
    for_operand,
    part_of,
    shape_of,
    whole_of,
)
from normfold.converter.passes.fold.layers import FoldedLayer
from normfold.converter.passes.fold.sample_norms import GAMMA_BETA_NORMS, SampleNorm
from normfold.converter.passes.fold.scalers import Scaler
from normfold.converter.passes.fold.state import FoldState, readers
from normfold.runtime.graph.edits import alias, supersede
from normfold.runtime.graph.lineage import mark_replaced, mark_rescaled
from normfold.runtime.graph.ops import LINEAR
from normfold.runtime.graph.values import op, use_count

_DEEPEST, _MOST_VISITS = 48, 4096
"""Bounds on one search, which keep folding linear in the size of the graph."""

_MOST_USES = 16
"""More uses than this are not all Shape nodes, and listing them would take quadratic time."""

_LARGEST_SHIFT = 1000
"""What a shift may grow to when its scale leaves; well within float16."""


@dataclass(frozen=True)
class Rescale:
    """The tensor is to hold `affine` of what it held or, going forward, the inverse."""

    value: ir.Value
    affine: Affine


@dataclass(frozen=True)
class Remove:
    """The scaler goes. If its input changes, that tensor takes over the output's name."""

    scaler: Scaler
    input_changes: bool


Change = Rescale | Remove | FoldedLayer | SampleNorm | Scaler
"""One edit of a fold. The last three hold new parameters for their node."""


class _FoldSearch:
    def __init__(self, state: FoldState, scaler: Scaler) -> None:
        self.state, self.graph, self.large_inputs = state, scaler.node.graph, scaler.large_inputs
        self.visits = 0
        # In float16, a plain factor may be all that keeps the tensors on one side of it finite.
        self.guards_range = scaler.statistics is None and not scaler.affine.without_shift().axes

    def _enter(self, depth: int) -> None:
        self.visits += 1
        if depth > _DEEPEST or self.visits > _MOST_VISITS:
            raise Refusal("no layer is near")

    def _checked_layer(self, layer: FoldedLayer) -> FoldedLayer:
        layer.require_fit(self.large_inputs)
        return layer

    def remove(self, scaler: Scaler, affine: Affine, depth: int) -> list[Change]:
        """Changes that drop a scaler, and leave `affine` of its input in its place."""
        changes = self.backward(scaler.x, affine, depth)
        return [*changes, Remove(scaler, bool(changes))]

    def backward(self, value: ir.Value | None, affine: Affine, depth: int) -> list[Change]:
        """Changes after which a tensor holds `affine` of what it held."""
        assert value is not None
        if not (affine.scales or affine.shifts):
            return []
        self._enter(depth)
        if (node := value.producer()) is None:
            raise Refusal(
                "it starts at a model input" if value.is_graph_input() else "it meets a constant"
            )
        if value.is_graph_output():
            raise Refusal("the tensor is also an output")
        if use_count(value) > _MOST_USES or len(readers(value)) > 1:
            raise Refusal("the tensor has another reader")
        if node.graph is not self.graph:
            raise Refusal("the tensor comes from outside its subgraph")
        if depth and self.guards_range and _is_half(value) and np.abs(affine.scale).max() > 1:
            raise Refusal("a float16 tensor on the way might overflow")
        return [Rescale(value, affine), *self._into_producer(node, value, affine, depth + 1)]

    def _into_producer(
        self, node: ir.Node, y: ir.Value, affine: Affine, depth: int
    ) -> list[Change]:
        kind = op(node)
        if (scaler := self.state.scalers.get(node)) is not None:
            if scaler.statistics is not None:
                return [scaler.followed_by(affine)]
            self.large_inputs |= scaler.large_inputs
            return self.remove(scaler, scaler.affine.then(affine), depth)
        if kind in LINEAR:
            return [self._checked_layer(self.state.layer(node).followed_by(affine))]
        if kind in GAMMA_BETA_NORMS and y is node.outputs[0]:
            return [self.state.sample_norm(node).followed_by(affine)]
        if kind in COMMUTING and y is node.outputs[0]:
            return self.backward(node.inputs[0], commute(node, affine, False), depth)
        if kind == "Concat":
            return [
                change
                for index, x in enumerate(node.inputs)
                for change in self.backward(x, part_of(affine, node, node.inputs, index), depth)
            ]
        if kind == "Split":
            whole = whole_of(affine, node, node.outputs, node.outputs.index(y))
            return self.backward(node.inputs[0], whole, depth)
        if kind in ("Add", "Sub", "Sum"):
            return self._into_operands(node, affine, affine.without_shift(), depth)
        if kind == "Mul" and not affine.shifts:
            return self._into_operands(node, affine, Affine.of(1.0, 0.0, affine.rank), depth)
        raise _cannot_cross(node)

    def _into_operands(self, node: ir.Node, one: Affine, rest: Affine, depth: int) -> list[Change]:
        """Some operand takes `one`, and each of the others takes `rest`."""
        refusal = None
        for chosen in range(len(node.inputs)):
            try:
                changes: list[Change] = []
                for slot, x in enumerate(node.inputs):
                    affine = one if slot == chosen else rest
                    if node.op_type == "Sub" and slot == 1:
                        affine = Affine(affine.scale, -affine.shift)
                    changes += self.backward(x, for_operand(affine, x), depth)
                return changes
            except Refusal as error:
                refusal = refusal or error
                if slot != chosen:  # An operand that refuses `rest` would refuse `one` too.
                    break
        assert refusal is not None
        raise refusal

    def forward(self, value: ir.Value, affine: Affine, depth: int) -> list[Change]:
        """Changes after which the readers of a tensor apply `affine` to it themselves."""
        if not (affine.scales or affine.shifts):
            return []
        self._enter(depth)
        if value.is_graph_output():
            raise Refusal("it ends at an output")
        changes: list[Change] = [Rescale(value, affine)] if depth else []
        for node, slot in readers(value):
            if node.graph is not self.graph:
                raise Refusal("a subgraph reads the tensor")
            changes += self._into_reader(node, slot, affine, depth + 1)
        return changes

    def _into_reader(self, node: ir.Node, slot: int, affine: Affine, depth: int) -> list[Change]:
        kind, y = op(node), node.outputs[0]
        if (scaler := self.state.scalers.get(node)) is not None:
            if scaler.statistics is None:
                raise Refusal("a scale or shift that stays is in the way")
            return [scaler.preceded_by(affine)]
        if kind in LINEAR and (layer := self.state.layer(node)).slot == slot:
            return [self._checked_layer(layer.preceded_by(affine))]
        if kind in ("Mul", "ReduceSum") and _is_half(y) and np.abs(affine.scale).min() < 1:
            raise Refusal("a float16 tensor on the way might overflow")
        if kind in COMMUTING and slot == 0:
            return self.forward(y, commute(node, affine, True), depth)
        if kind == "Concat":
            return self.forward(y, whole_of(affine, node, node.inputs, slot), depth)
        if kind == "Split":
            return [
                change
                for index, part in enumerate(node.outputs)
                for change in self.forward(part, part_of(affine, node, node.outputs, index), depth)
            ]
        if (kind == "Mul" and not affine.shifts) or (kind in ("Add", "Sum") and not affine.scales):
            return self.forward(y, Affine.of(affine.scale, affine.shift, len(shape_of(y))), depth)
        raise _cannot_cross(node)


def _is_half(value: ir.Value) -> bool:
    return value.dtype == ir.DataType.FLOAT16


def _cannot_cross(node: ir.Node) -> Refusal:
    return Refusal(f"it cannot cross {node.op_type}")


def plan_backward(state: FoldState, scaler: Scaler) -> list[Change]:
    return _require_distinct(_FoldSearch(state, scaler).remove(scaler, scaler.affine, 0))


def plan_forward(state: FoldState, scaler: Scaler) -> list[Change]:
    return _require_distinct(
        [*_FoldSearch(state, scaler).forward(scaler.y, scaler.affine, 0), Remove(scaler, False)]
    )


def plan_scale_forward(
    state: FoldState, last: Scaler, affine: Affine
) -> tuple[list[Change], Affine]:
    """As s x + t = s (x + t / s), the scale can go on where the shift cannot. Returns what stays.

    `affine` is the effect of a whole chain of scalers, which ends in `last`.
    """
    if not (np.abs(affine.shift) < _LARGEST_SHIFT * np.abs(affine.scale)).all():
        raise Refusal("the scale is too small")
    search = _FoldSearch(state, replace(last, affine=affine))
    changes = _require_distinct(search.forward(last.y, affine.without_shift(), 1))
    return changes, Affine.of(1.0, affine.shift / affine.scale, affine.rank)


def _require_distinct(changes: list[Change]) -> list[Change]:
    values = [change.value for change in changes if isinstance(change, Rescale)]
    if len(set(values)) < len(values):
        raise Refusal("it would reach one tensor by two paths")
    return changes


def apply(state: FoldState, changes: Sequence[Change], forward: bool) -> None:
    for change in changes:
        if isinstance(change, FoldedLayer):
            state.layers[change.node] = change
        elif isinstance(change, SampleNorm):
            state.sample_norms[change.node] = change
        elif isinstance(change, Scaler):
            state.scalers[change.node] = change
        elif isinstance(change, Rescale):
            scale, shift = change.affine.scale, change.affine.shift
            if not forward:
                mark_rescaled(change.value, scale, shift)
            elif (np.abs(scale) > 1e-30).all():  # Its inverse fits float32.
                mark_rescaled(change.value, 1 / scale, -shift / scale)
            else:
                mark_replaced(change.value)
    takers = {c.node.op_type for c in changes if isinstance(c, FoldedLayer | SampleNorm | Scaler)}
    names = " and ".join(sorted(takers)).replace("BatchNormalization", "norm")
    note = (
        f"into the {names} {'after' if forward else 'before'} it" if takers else "it has no effect"
    )
    for change in changes:
        if isinstance(change, Remove):
            state.notes[change.scaler.node] = note
            (supersede if change.input_changes else alias)(change.scaler.y, change.scaler.x)
