"""Reading the terms of a sum as branches: linear maps of a tensor, each scaled and shifted."""

from dataclasses import dataclass, replace

import onnx_ir as ir

from normfold.converter.passes.fold.affine import Affine, Refusal
from normfold.converter.passes.fold.commute import shape_of
from normfold.converter.passes.fold.state import FoldState, only_reader
from normfold.runtime.graph.ops import LINEAR
from normfold.runtime.graph.values import op
from normfold.runtime.graph.windows import read_window

_DEEPEST, _SUM_DEPTH, _LAYER_DEPTH = 32, 4, 8
"""A bound on recursion that keeps merging linear, and how much of it a sum or a layer uses."""


@dataclass(frozen=True)
class Branch:
    """affine(node(source)), where no node means the identity."""

    source: ir.Value
    node: ir.Node | None
    affine: Affine
    first: "Branch | None" = None
    """A 1×1 convolution between the source and the node."""


@dataclass(frozen=True)
class Term:
    """One signed operand of a sum, as branches of one source. `inner` holds all its nodes."""

    value: ir.Value
    negative: bool
    branches: list[Branch]
    inner: list[ir.Node]


def is_sum(state: FoldState, node: ir.Node | None) -> bool:
    return op(node) in ("Add", "Sub", "Sum") and node not in state.scalers


def _exclusive_producer(value: ir.Value) -> ir.Node | None:
    """The producer of a tensor that only one node reads."""
    return value.producer() if only_reader(value) else None


def flatten(state: FoldState, root: ir.Node) -> tuple[list[tuple[ir.Value, bool]], list[ir.Node]]:
    """The operands of nested sums, each with whether it is subtracted; and those sums."""
    operands = []
    sums: list[ir.Node] = []
    stack = [(root.outputs[0], False)]
    while stack:
        value, negative = stack.pop()
        node = _exclusive_producer(value) if sums else root
        if node is not None and is_sum(state, node):
            sums.append(node)
            first, *rest = filter(None, node.inputs)
            stack += [(other, negative != (node.op_type == "Sub")) for other in reversed(rest)]
            stack.append((first, negative))
        else:
            operands.append((value, negative))
    return operands, sums


def read_term(state: FoldState, value: ir.Value, negative: bool, depth: int = 0) -> Term:
    rank, node = len(shape_of(value)), _exclusive_producer(value)
    sign = Affine.of(-1.0 if negative else 1.0, 0.0, rank)
    itself = Term(value, negative, [Branch(value, None, sign)], [])
    if node is None or depth > _DEEPEST:
        return itself
    if (scaler := state.scalers.get(node)) is not None:
        below, after = read_term(state, scaler.x, False, depth + 1), scaler.affine.then(sign)
        first, *rest = below.branches  # The shift is added once, and the scale goes to all.
        branches = [replace(first, affine=first.affine.then(after))]
        branches += [replace(b, affine=b.affine.then(after.without_shift())) for b in rest]
        return Term(value, negative, branches, [node, *below.inner])
    if is_sum(state, node):
        operands, sums = flatten(state, node)
        parts = [
            read_term(state, v, minus != negative, depth + _SUM_DEPTH) for v, minus in operands
        ]
        branches = [branch for part in parts for branch in part.branches]
        if len({branch.source for branch in branches}) > 1:
            return itself
        return Term(value, negative, branches, sums + [n for part in parts for n in part.inner])
    if (source := _linear_input(state, node)) is None:
        return itself
    if (
        op(node) in ("Conv", "AveragePool")
        and _exclusive_producer(source)
        and source.shape is not None
    ):
        below = read_term(state, source, False, depth + _LAYER_DEPTH)
        if len(below.branches) == 1 and _is_pointwise(state, first := below.branches[0]):
            chain = Branch(first.source, node, sign, first)
            return Term(value, negative, [chain], [node, *below.inner])
    return Term(value, negative, [Branch(source, node, sign)], [node])


def _is_pointwise(state: FoldState, branch: Branch) -> bool:
    node = branch.node
    if node is None or op(node) != "Conv" or branch.first is not None:
        return False
    return {*state.layer(node).taps, *node.attributes.get_ints("strides", ())} == {1}


def _linear_input(state: FoldState, node: ir.Node) -> ir.Value | None:
    """The input of a node that is a linear map with plain, constant weights."""
    if op(node) == "AveragePool":
        window = read_window(node)
        uniform = not window.may_pad or node.attributes.get_int("count_include_pad")
        return node.inputs[0] if uniform and not window.ceil_mode else None
    if op(node) not in LINEAR:
        return None
    try:
        layer = state.layer(node)
    except Refusal:
        return None
    plain = not layer.quantised and layer.offset.ndim == 1
    return layer.x if plain and layer.in_axis == layer.out_axis else None
