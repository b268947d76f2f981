"""The table of gradient rules, and the walk that applies it from an output to the weights."""

from collections.abc import Collection, Mapping, Sequence

import onnx_ir as ir

from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.graph.ops import RECURRENT, RESHAPES, SCATTERS
from normfold.runtime.graph.values import label, op
from normfold.runtime.graph.walk import reads
from normfold.runtime.training.rules import (
    elementwise,
    layout,
    matrices,
    recurrent,
    reductions,
    resize,
    windows,
)
from normfold.runtime.training.tape import Grads, Rule, Tape, no_rule


def _through_time(t: Tape, node: ir.Node, dy: ir.Value) -> Grads:
    return recurrent.through_time(differentiate, t, node)


GRADIENTS: dict[str, Rule] = {
    **{op: elementwise.by_slope(slope) for op, slope in elementwise.SLOPES.items()},
    **{op: reductions.by_slope(slope) for op, slope in reductions.SLOPES.items()},
    **dict.fromkeys(("Cast", "Identity"), elementwise.identity),
    **dict.fromkeys(("Ceil", "Floor", "Round", "Sign"), elementwise.flat),
    **dict.fromkeys(RECURRENT, _through_time),
    **dict.fromkeys(RESHAPES, layout.reshape),
    **dict.fromkeys(SCATTERS, layout.scatter),
    "Add": elementwise.add,
    "AveragePool": windows.average_pool,
    "Concat": layout.concat,
    "Conv": windows.conv,
    "ConvTranspose": windows.conv_transpose,
    "CumSum": reductions.cumulative_sum,
    "DepthToSpace": layout.depth_to_space,
    "Div": elementwise.divide,
    "Einsum": matrices.einsum,
    "Expand": layout.expand,
    "Gather": layout.gather,
    "GatherElements": layout.gather_elements,
    "GatherND": layout.gather_nd,
    "Gemm": matrices.gemm,
    "GroupNormalization": reductions.group_normalization,
    "InstanceNormalization": reductions.group_normalization,
    "LayerNormalization": reductions.layer_normalization,
    "LogSoftmax": reductions.log_softmax,
    "LpNormalization": reductions.lp_normalization,
    "MatMul": matrices.matmul,
    "Max": elementwise.extreme,
    "MaxPool": windows.max_pool,
    "Mean": elementwise.mean,
    "Min": elementwise.extreme,
    "Mul": elementwise.multiply,
    "PRelu": elementwise.prelu,
    "Pad": layout.pad,
    "Pow": elementwise.power,
    "Resize": resize.resize,
    "Slice": layout.slice_,
    "Softmax": reductions.softmax,
    "SpaceToDepth": layout.space_to_depth,
    "Split": layout.split,
    "Sub": elementwise.subtract,
    "Sum": elementwise.add,
    "Tile": layout.tile,
    "Transpose": layout.transpose,
    "Where": elementwise.where,
}


def differentiate(
    nodes: Sequence[ir.Node],
    weights: Collection[ir.Value],
    output: ir.Value,
    dy: ir.Value,
    own_rules: Mapping[ir.Node, Rule] | None = None,
    names: set[str | None] | None = None,
) -> Tape:
    """A tape that takes `dy`, the gradient of `output`, to the gradients of the weights.

    Only values that depend on a weight get a gradient, so nothing runs below the first one.
    """
    active = set(weights)
    for node in nodes:
        if not active.isdisjoint(reads(node)):
            active.update(y for y in node.outputs if _carries_gradient(node, y))
    rules = {node: GRADIENTS.get(op(node) or "") for node in nodes}
    rules |= own_rules or {}

    path, reached = [], {output} & active
    for node in reversed(nodes):
        if not reached.isdisjoint(node.outputs):
            reached |= active.intersection(reads(node))
            path.append(node)
    _refuse([node for node in reversed(path) if rules[node] is None])

    tape = Tape(active, names)
    tape.accumulate(output, dy)
    for node in path:
        if (rule := rules[node]) is not None and any(y in tape.gradients for y in node.outputs):
            _apply(tape, node, rule)
    return tape


def _carries_gradient(node: ir.Node, value: ir.Value) -> bool:
    """Integers end a gradient, but quantised ones stand for floats: they must be refused."""
    return value.dtype is None or value.dtype.is_floating_point() or "Quantize" in node.op_type


def _apply(tape: Tape, node: ir.Node, rule: Rule) -> None:
    """A rule for several outputs takes their gradients from the tape."""
    given = [y for y in node.outputs if y in tape.gradients]
    if node.op_type not in RECURRENT | {"Split"} and given != [node.outputs[0]]:
        raise no_rule(node, "only its first output has a gradient rule")
    gradients = rule(tape, node, tape.gradients[given[0]])
    for slot, x in enumerate(node.inputs):
        if x is None or not tape.wants(x):
            continue
        if slot >= len(gradients):
            raise no_rule(node, f"its input '{x.name}' has no gradient rule")
        if (gradient := gradients[slot]) is not None:
            tape.accumulate(x, gradient)


def _refuse(nodes: Sequence[ir.Node]) -> None:
    first = {node.op_type: node for node in reversed(nodes)}
    if first:
        listed = ", ".join(f"{kind} (node '{label(first[kind])}')" for kind in sorted(first))
        raise NormfoldError(
            f"Cannot train this model: there is no gradient rule for {listed}. "
            "`normfold adapt` needs no gradients."
        )
