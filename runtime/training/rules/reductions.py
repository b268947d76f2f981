"""Gradients of reductions, softmax, and the normalisations that work within one sample."""

import math
from collections.abc import Callable, Sequence

import onnx_ir as ir

from normfold.runtime.graph.builder import Operand
from normfold.runtime.graph.norms import read_epsilon
from normfold.runtime.graph.values import attribute, operands
from normfold.runtime.training.tape import Grads, Rule, Tape, setting, shape

ReductionSlope = Callable[[Tape, ir.Value, ir.Value, list[int]], Operand]
"""dy/dx from x, y with its reduced axes kept, and those axes."""


def by_slope(slope: ReductionSlope) -> Rule:
    def rule(t: Tape, node: ir.Node, dy: ir.Value) -> Grads:
        x = operands(node)[0]
        sizes, axes = shape(x), _reduced_axes(node)
        kept = [1 if axis in axes else size for axis, size in enumerate(sizes)]
        dx = t.product(t.reshape(dy, kept), slope(t, x, t.reshape(node.outputs[0], kept), axes))
        return (t.op("Expand", dx, sizes),)

    return rule


def _reduced_axes(node: ir.Node) -> list[int]:
    rank = len(shape(node.inputs[0]))
    if node.op_type.startswith("Global"):
        return list(range(2, rank))
    default = [] if attribute(node, "noop_with_empty_axes", 0) else range(rank)
    return [axis % rank for axis in setting(node, 1) or default]


def _average(t: Tape, x: ir.Value, y: ir.Value, axes: list[int]) -> Operand:
    return 1 / math.prod(shape(x)[axis] for axis in axes)


def _winners(t: Tape, x: ir.Value, y: ir.Value, axes: list[int]) -> Operand:
    """Elements that tie share the gradient."""
    winners = t.mask("Equal", x, y)
    return t.op("Div", winners, t.sum(winners, axes))


def _product_of_others(t: Tape, x: ir.Value, y: ir.Value, axes: list[int]) -> Operand:
    """The product of the other elements, which y / x gives only where none is zero."""
    zero = t.mask("Equal", x, 0.0)
    nonzero = t.op("Add", x, zero)
    product = t.op("ReduceProd", nonzero, axes, noop_with_empty_axes=1)
    return t.product(t.op("Div", product, nonzero), t.mask("Equal", t.sum(zero, axes), zero))


SLOPES: dict[str, ReductionSlope] = {
    "GlobalAveragePool": _average,
    "GlobalMaxPool": _winners,
    "ReduceL1": lambda t, x, y, axes: t.op("Sign", x),
    "ReduceL2": lambda t, x, y, axes: t.op("Div", x, t.nonzero(y)),
    "ReduceLogSum": lambda t, x, y, axes: t.op("Exp", t.op("Neg", y)),
    "ReduceLogSumExp": lambda t, x, y, axes: t.op("Exp", t.op("Sub", x, y)),
    "ReduceMax": _winners,
    "ReduceMean": _average,
    "ReduceMin": _winners,
    "ReduceProd": _product_of_others,
    "ReduceSum": lambda t, x, y, axes: 1.0,
    "ReduceSumSquare": lambda t, x, y, axes: t.product(x, 2.0),
}


def cumulative_sum(t: Tape, node: ir.Node, dy: ir.Value) -> Grads:
    exclusive, reverse = attribute(node, "exclusive", 0), attribute(node, "reverse", 0)
    return (t.op("CumSum", dy, node.inputs[1], exclusive=exclusive, reverse=1 - reverse),)


def softmax(t: Tape, node: ir.Node, dy: ir.Value) -> Grads:
    """dx = y·(dy − Σ y·dy)"""
    y, axes = node.outputs[0], [attribute(node, "axis", -1)]
    return (t.product(y, t.op("Sub", dy, t.sum(t.product(y, dy), axes))),)


def log_softmax(t: Tape, node: ir.Node, dy: ir.Value) -> Grads:
    """dx = dy − exp(y)·Σ dy"""
    total = t.sum(dy, [attribute(node, "axis", -1)])
    return (t.op("Sub", dy, t.product(t.op("Exp", node.outputs[0]), total)),)


def lp_normalization(t: Tape, node: ir.Node, dy: ir.Value) -> Grads:
    """dx = (dy − ∂‖x‖/∂x · Σ y·dy) / ‖x‖"""
    x, y, axes = node.inputs[0], node.outputs[0], [attribute(node, "axis", -1)]
    p = attribute(node, "p", 2)
    along = t.product(y if p == 2 else t.op("Sign", x), t.sum(t.product(y, dy), axes))
    return (t.op("Div", t.op("Sub", dy, along), t.nonzero(t.op(f"ReduceL{p}", x, axes))),)


def layer_normalization(t: Tape, node: ir.Node, dy: ir.Value) -> Grads:
    sizes = shape(node.inputs[0])
    rows = math.prod(sizes[: attribute(node, "axis", -1)])
    return _standardised(t, node, dy, rows, [shape(value) for value in operands(node)[1:]])


def group_normalization(t: Tape, node: ir.Node, dy: ir.Value) -> Grads:
    """InstanceNormalization shares this rule: it has a group for each channel."""
    n, channels, *plane = shape(node.inputs[0])
    rows = n * attribute(node, "num_groups", channels)
    return _standardised(t, node, dy, rows, [[channels] + [1] * len(plane)] * 2)


def _standardised(
    t: Tape, node: ir.Node, dy: ir.Value, rows: int, aligned: Sequence[Sequence[int]]
) -> Grads:
    """y = γ·h + β, where h is x standardised in `rows` runs; γ and β broadcast as `aligned`.

    With g = γ·dy:  dx = (g − mean g − h·mean(g·h)) / √(v + ε)
    """
    x, *parameters = operands(node)
    sizes = shape(x)

    def centred(value: ir.Value) -> ir.Value:
        value = t.reshape(value, [rows, -1])
        return t.op("Sub", value, t.op("ReduceMean", value, [1]))

    deviation = centred(x)
    variance = t.op("ReduceMean", t.product(deviation, deviation), [1])
    spread = t.op("Sqrt", t.op("Add", variance, read_epsilon(node)))
    h = t.op("Div", deviation, spread)
    g = centred(t.product(dy, t.reshape(parameters[0], aligned[0])))
    along = t.product(h, t.op("ReduceMean", t.product(g, h), [1]))
    dx = t.reshape(t.op("Div", t.op("Sub", g, along), spread), sizes)
    terms = zip(parameters, aligned, (t.product(dy, t.reshape(h, sizes)), dy), strict=False)
    return dx, *(t.reshape(t.unbroadcast(d, sizes, at), shape(p)) for p, at, d in terms)
