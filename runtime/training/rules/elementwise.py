"""Gradients of broadcasting arithmetic and of the neurons. At a kink they are PyTorch's."""

import math
from collections.abc import Callable

import onnx_ir as ir

from normfold.runtime.graph.builder import Operand
from normfold.runtime.graph.values import attribute, operand, operands
from normfold.runtime.training.tape import Grads, Rule, Tape, shape

Slope = Callable[[Tape, ir.Node, ir.Value, ir.Value], Operand]
"""dy/dx from the node, x and y."""


def by_slope(slope: Slope) -> Rule:
    def rule(t: Tape, node: ir.Node, dy: ir.Value) -> Grads:
        return (t.product(dy, slope(t, node, operands(node)[0], node.outputs[0])),)

    return rule


def _broadcast(t: Tape, node: ir.Node, *gradients: ir.Value | None) -> Grads:
    """Bring gradients that have the output's shape to those of the inputs."""
    have = shape(node.outputs[0])
    return tuple(
        None if gradient is None else t.unbroadcast(gradient, have, shape(x))
        for x, gradient in zip(node.inputs, gradients, strict=True)
    )


def identity(t: Tape, node: ir.Node, dy: ir.Value) -> Grads:
    return (dy,)


def flat(t: Tape, node: ir.Node, dy: ir.Value) -> Grads:
    """A step function."""
    return (None,)


def add(t: Tape, node: ir.Node, dy: ir.Value) -> Grads:
    return _broadcast(t, node, *[dy] * len(node.inputs))


def mean(t: Tape, node: ir.Node, dy: ir.Value) -> Grads:
    return add(t, node, t.product(dy, 1 / len(node.inputs)))


def subtract(t: Tape, node: ir.Node, dy: ir.Value) -> Grads:
    return _broadcast(t, node, dy, t.op("Neg", dy))


def multiply(t: Tape, node: ir.Node, dy: ir.Value) -> Grads:
    a, b = node.inputs
    return _broadcast(t, node, t.product(dy, b), t.product(dy, a))


def divide(t: Tape, node: ir.Node, dy: ir.Value) -> Grads:
    """da = dy / b,  db = −y·dy / b"""
    da = t.op("Div", dy, node.inputs[1])
    return _broadcast(t, node, da, t.product(da, node.outputs[0], -1.0))


def power(t: Tape, node: ir.Node, dy: ir.Value) -> Grads:
    """da = dy·b·a^(b−1),  db = dy·y·ln a"""
    a = operands(node)[0]
    b = t.op("Cast", node.inputs[1], to=ir.DataType.FLOAT)
    da = t.product(dy, b, t.op("Pow", a, t.op("Sub", b, 1.0)))
    return _broadcast(t, node, da, t.product(dy, node.outputs[0], t.op("Log", t.nonzero(a))))


def extreme(t: Tape, node: ir.Node, dy: ir.Value) -> Grads:
    """Max and Min: inputs that tie share the gradient."""
    winners = [t.mask("Equal", x, node.outputs[0]) for x in node.inputs]
    share = t.op("Div", dy, t.op("Sum", *winners))
    return _broadcast(t, node, *(t.product(share, winner) for winner in winners))


def where(t: Tape, node: ir.Node, dy: ir.Value) -> Grads:
    test = node.inputs[0]
    return _broadcast(t, node, None, t.op("Where", test, dy, 0.0), t.op("Where", test, 0.0, dy))


def prelu(t: Tape, node: ir.Node, dy: ir.Value) -> Grads:
    x, slope = operands(node)
    dx = t.product(dy, _above_zero(t, x, slope))
    return _broadcast(t, node, dx, t.product(dy, t.op("Min", x, 0.0)))


def _above_zero(t: Tape, x: ir.Value, otherwise: Operand, then: float = 1.0) -> ir.Value:
    return t.op("Where", t.op("Greater", x, 0.0), then, otherwise)


def _between(t: Tape, x: ir.Value, low: Operand, high: Operand) -> ir.Value:
    above = t.mask("Greater", x, -math.inf if low is None else low)
    return t.product(above, t.mask("Less", x, math.inf if high is None else high))


def _bell(t: Tape, x: ir.Value, rate: float, height: float) -> ir.Value:
    """height·exp(−rate·x²)"""
    return t.product(t.op("Exp", t.product(x, x, -rate)), height)


def _one_minus_square(t: Tape, x: ir.Value) -> ir.Value:
    return t.op("Sub", 1.0, t.product(x, x))


def _selu(t: Tape, node: ir.Node, x: ir.Value, y: ir.Value) -> Operand:
    gamma = attribute(node, "gamma", 1.05070102)
    return _above_zero(t, y, t.op("Add", y, gamma * attribute(node, "alpha", 1.67326319)), gamma)


def _celu(t: Tape, node: ir.Node, x: ir.Value, y: ir.Value) -> Operand:
    return _above_zero(t, x, t.op("Exp", t.op("Div", x, attribute(node, "alpha", 1.0))))


def _softsign(t: Tape, node: ir.Node, x: ir.Value, y: ir.Value) -> Operand:
    root = t.op("Sub", 1.0, t.op("Abs", y))
    return t.product(root, root)


def _hard_sigmoid(t: Tape, node: ir.Node, x: ir.Value, y: ir.Value) -> Operand:
    return t.product(_between(t, y, 0.0, 1.0), attribute(node, "alpha", 0.2))


def _hard_swish(t: Tape, node: ir.Node, x: ir.Value, y: ir.Value) -> Operand:
    """0 below −3, 1 above 3, x/3 + 1/2 between."""
    gate = t.op("HardSigmoid", x, alpha=1 / 6, beta=0.5)
    return t.op("Add", gate, t.product(_between(t, x, -3.0, 3.0), x, 1 / 6))


def _gelu(t: Tape, node: ir.Node, x: ir.Value, y: ir.Value) -> Operand:
    """y = x·(1 + s) / 2, where s is erf(x/√2) or tanh(√(2/π)·(x + 0.044715·x³))."""
    root = math.sqrt(2 / math.pi)
    if attribute(node, "approximate", "none") == "tanh":
        square = t.product(x, x, 0.044715)
        s = t.op("Tanh", t.product(x, t.op("Add", square, 1.0), root))
        ds = t.product(_one_minus_square(t, s), t.op("Add", t.product(square, 3.0), 1.0), root)
    else:
        s, ds = t.op("Erf", t.product(x, math.sqrt(0.5))), _bell(t, x, 0.5, root)
    return t.product(t.op("Add", t.op("Add", s, 1.0), t.product(x, ds)), 0.5)


def _mish(t: Tape, node: ir.Node, x: ir.Value, y: ir.Value) -> Operand:
    gate = t.op("Tanh", t.op("Softplus", x))
    return t.op("Add", gate, t.product(x, _one_minus_square(t, gate), t.op("Sigmoid", x)))


def _swish(t: Tape, node: ir.Node, x: ir.Value, y: ir.Value) -> Operand:
    alpha = attribute(node, "alpha", 1.0)
    gate = t.op("Sigmoid", t.product(x, alpha))
    return t.op("Add", gate, t.product(y, t.op("Sub", 1.0, gate), alpha))


SLOPES: dict[str, Slope] = {
    "Abs": lambda t, n, x, y: t.op("Sign", x),
    "Celu": _celu,
    "Clip": lambda t, n, x, y: _between(t, y, operand(n, 1), operand(n, 2)),
    "Cos": lambda t, n, x, y: t.op("Neg", t.op("Sin", x)),
    "Elu": lambda t, n, x, y: _above_zero(t, x, t.op("Add", y, attribute(n, "alpha", 1.0))),
    "Erf": lambda t, n, x, y: _bell(t, x, 1.0, 2 / math.sqrt(math.pi)),
    "Exp": lambda t, n, x, y: y,
    "Gelu": _gelu,
    "HardSigmoid": _hard_sigmoid,
    "HardSwish": _hard_swish,
    "LeakyRelu": lambda t, n, x, y: _above_zero(t, x, attribute(n, "alpha", 0.01)),
    "Log": lambda t, n, x, y: t.op("Reciprocal", x),
    "Mish": _mish,
    "Neg": lambda t, n, x, y: -1.0,
    "Reciprocal": lambda t, n, x, y: t.product(y, y, -1.0),
    "Relu": lambda t, n, x, y: t.mask("Greater", y, 0.0),
    "Selu": _selu,
    "Sigmoid": lambda t, n, x, y: t.op("Sub", y, t.product(y, y)),
    "Sin": lambda t, n, x, y: t.op("Cos", x),
    "Softplus": lambda t, n, x, y: t.op("Sigmoid", x),
    "Softsign": _softsign,
    "Sqrt": lambda t, n, x, y: t.op("Div", 0.5, y),
    "Swish": _swish,
    "Tanh": lambda t, n, x, y: _one_minus_square(t, y),
    "ThresholdedRelu": lambda t, n, x, y: t.mask("Greater", x, attribute(n, "alpha", 1.0)),
}
