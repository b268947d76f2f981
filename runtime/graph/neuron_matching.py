"""Recognising a neuron in a graph, however it is spelt.

The nodes after a tensor x are evaluated symbolically, each result as

    scale · f(a·x + b) + shift        or, gated,        x · (scale · f(a·x + b) + shift)

so the order and grouping of a spelling's constants do not matter. The longest stretch that
equals one of the neurons is the match.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import onnx_ir as ir

from normfold.runtime.graph.neurons import Neuron
from normfold.runtime.graph.values import constant, op

_MOST_NODES = 24


@dataclass(frozen=True)
class NeuronMatch:
    """`nodes`, in graph order, compute `output`; nothing else reads their other results."""

    neuron: Neuron
    nodes: tuple[ir.Node, ...]
    output: ir.Value


@dataclass(frozen=True)
class _Form:
    """With no `f` it is the line scale·x + shift. Any f is clipped to [low, high]."""

    f: str | None = None
    a: float = 1.0
    b: float = 0.0
    parameter: Any = None
    low: float = -math.inf
    high: float = math.inf
    scale: float = 1.0
    shift: float = 0.0
    gated: bool = False


def match_neuron(x: ir.Value, *, only_reader: bool = True) -> NeuronMatch | None:
    """The neuron that is applied to x. By default nothing else may read x."""
    if x.dtype is None or not x.dtype.is_floating_point() or (only_reader and x.is_graph_output()):
        return None
    forms, reached = {x: _Form()}, [x]
    needs: dict[ir.Value, dict[ir.Node, None]] = {x: {}}
    for value in reached:
        for node in value.consumers():
            y = node.outputs[0]
            if y in forms or len(forms) > _MOST_NODES or node.graph is not x.graph:
                continue
            if (form := _advance(node, x, forms)) is not None:
                forms[y] = form
                needs[y] = {n: None for v in node.inputs if v in needs for n in needs[v]}
                needs[y][node] = None
                reached.append(y)
    tolerance = 4 * float(x.dtype.eps) if x.dtype != ir.DataType.FLOAT16 else 1e-3
    for y in sorted(reached[1:], key=lambda value: -len(needs[value])):
        inner = [node.outputs[0] for node in needs[y]][:-1] + ([x] if only_reader else [])
        closed = all(not v.is_graph_output() and needs[y].keys() >= {*v.consumers()} for v in inner)
        if closed and (neuron := _neuron(forms[y], tolerance)) is not None:
            return NeuronMatch(neuron, tuple(needs[y]), y)
    return None


def _number(value: ir.Value | None, x: ir.Value) -> float | None:
    """A constant of one element, unless broadcasting it would raise the rank of x."""
    tensor = None if value is None else ir.convenience.get_const_tensor(value)
    if tensor is None or tensor.size != 1 or len(tensor.shape) > len(x.shape or ()):
        return None
    array = constant(value)
    return None if array is None or math.isnan(number := float(array.item())) else number


def _advance(node: ir.Node, x: ir.Value, forms: dict[ir.Value, _Form]) -> _Form | None:
    if op(node) == "PRelu":
        slopes = _slopes(node.inputs[1], x) if node.inputs[0] is x else None
        return None if slopes is None else _Form("PRelu", parameter=slopes)
    if (rule := _RULES.get(op(node) or "")) is None or len(node.outputs) != 1:
        return None
    operands = [v and (forms[v] if v in forms else _number(v, x)) for v in node.inputs]
    if any(operand is None and v for operand, v in zip(operands, node.inputs, strict=True)):
        return None
    if node.op_type in ("Add", "Mul", "Max", "Min") and not isinstance(operands[0], _Form):
        operands.reverse()
    first, *rest = operands
    if not isinstance(first, _Form):
        return None
    if any(isinstance(operand, _Form) for operand in rest):
        return _join(node.op_type, first, rest[0]) if len(rest) == 1 else None
    return rule(first, node.attributes, *rest)


def _slopes(value: ir.Value | None, x: ir.Value) -> tuple[float, ...] | None:
    """PRelu's slopes, if they lie along axis 1."""
    if (slopes := constant(value)) is None or x.shape is None or slopes.ndim > len(x.shape):
        return None
    shape = (1,) * (len(x.shape) - slopes.ndim) + slopes.shape
    numbers = tuple(map(float, slopes.flat))
    along = slopes.size == 1 or (len(shape) > 1 and shape[1] == slopes.size > 0)
    return numbers if along and all(map(math.isfinite, numbers)) else None


def _times(form: _Form, factor: float) -> _Form | None:
    if factor == 0 or not math.isfinite(factor):
        return None
    return replace(form, scale=form.scale * factor, shift=form.shift * factor)


def _plus(form: _Form, term: float) -> _Form | None:
    return None if form.gated or math.isinf(term) else replace(form, shift=form.shift + term)


def _apply(form: _Form, f: str, parameter: Any = None) -> _Form | None:
    return None if form.f else _Form(f, form.scale, form.shift, parameter)


def _clip(form: _Form | None, low: float | None = None, high: float | None = None) -> _Form | None:
    if form is not None and form.f is None:
        form = _apply(form, "Identity")
    if form is None or form.gated or (form.scale, form.shift) != (1, 0):
        return None
    low = form.low if low is None else max(low, form.low)
    high = form.high if high is None else min(high, form.high)
    return replace(form, low=low, high=high) if low < high else None


def _hard_sigmoid(form: _Form, a: float, b: float) -> _Form | None:
    if form.f or a == 0:
        return None
    return _clip(_Form(scale=a * form.scale, shift=a * form.shift + b), 0, 1)


def _join(op_type: str, one: _Form, other: Any) -> _Form | None:
    line, other = (one, other) if one.f is None else (other, one)
    if line.f is not None or line.shift != 0 or other.gated:
        return None
    if op_type == "Mul" and other.f is not None:
        return _times(replace(other, gated=True), line.scale)
    if op_type == "Max" and other.f is None and other.shift == 0:
        slope, top = sorted((line.scale, other.scale))
        return _Form("LeakyRelu", parameter=slope) if top == 1 else None
    return None


def _unary(f: str, alpha: float | None = None) -> Callable[..., _Form | None]:
    return lambda form, attributes: _apply(form, f, attributes.get_float("alpha", alpha))


_RULES: dict[str, Callable[..., _Form | None]] = {
    # op: (form of its first input, attributes, its constant inputs) -> form of its output
    "Add": lambda form, _, term: _plus(form, term),
    "Sub": lambda form, _, term: _plus(form, -term),
    "Mul": lambda form, _, factor: _times(form, factor),
    "Div": lambda form, _, divisor: _times(form, 1 / divisor) if divisor else None,
    "Pow": lambda form, _, exponent: _apply(form, "Pow", exponent),
    "Relu": lambda form, _: _clip(form, 0.0),
    "Clip": lambda form, _, *limits: _clip(form, *limits),
    "Max": lambda form, _, *lows: _clip(form, low=max(lows, default=None)),
    "Min": lambda form, _, *highs: _clip(form, high=min(highs, default=None)),
    "HardSigmoid": lambda form, attributes: _hard_sigmoid(
        form, attributes.get_float("alpha", 0.2), attributes.get_float("beta", 0.5)
    ),
    "Gelu": lambda form, attributes: (
        _apply(form, "Gelu") if attributes.get_string("approximate", "none") == "none" else None
    ),
    "LeakyRelu": _unary("LeakyRelu", 0.01),
    "Elu": _unary("Elu", 1.0),
    "Swish": _unary("Swish", 1.0),
    **{f: _unary(f) for f in "Abs Erf Exp HardSwish Log Sigmoid Softplus Softsign Tanh".split()},
}

_PLAIN = {
    "Abs": "absolute",
    "Elu": "elu",
    "Gelu": "gelu",
    "HardSwish": "hard_swish",
    "LeakyRelu": "relu",
    "PRelu": "prelu",
    "Sigmoid": "sigmoid",
    "Softsign": "softsign",
}


def _neuron(form: _Form, tolerance: float) -> Neuron | None:
    """The neuron that a form equals, to within the rounding of its constants."""

    def near(found: tuple[float, ...], *wanted: float) -> bool:
        pairs = zip(found, wanted, strict=True)
        return all(math.isclose(p, q, rel_tol=tolerance) for p, q in pairs)

    f, a, b, low, high = form.f, form.a, form.b, form.low, form.high
    scale, shift, parameter = form.scale, form.shift, form.parameter
    if not all(map(math.isfinite, (a, b, scale, shift))):
        return None
    if isinstance(parameter, float) and not math.isfinite(parameter):
        return None
    bare = (a, b, scale, shift) == (1, 0, 1, 0) and not form.gated
    if f is None:
        return Neuron("linear", scale, shift)
    if f == "Identity" and shift == 0 and low == 0 and near((scale * high,), 1):
        if form.gated:
            return Neuron("hard_swish") if near((a / high, b / high), 1 / 6, 0.5) else None
        return Neuron("hard_sigmoid", a / high, b / high)
    if bare and f == "Identity" and low == 0:
        return Neuron("relu") if high == math.inf else Neuron("relun", 0.0, high)
    if bare and f in ("Identity", "LeakyRelu") and low == -math.inf and high < math.inf:
        return Neuron("relun", 1.0 if f == "Identity" else parameter, high)
    if (low, high) != (-math.inf, math.inf):
        return None
    if form.gated:
        if f == "Sigmoid" and near((a, b, scale, shift), 1, 0, 1, 0):
            return Neuron("silu")
        if f == "Erf" and near((a, b, scale, shift), math.sqrt(0.5), 0, 0.5, 0.5):
            return Neuron("gelu")
        return None
    if bare and f in _PLAIN:
        return Neuron(_PLAIN[f], parameter)
    if bare and f == "Swish" and parameter == 1:
        return Neuron("silu")
    if shift != 0:
        return None
    if f in ("Tanh", "Softplus") and b == 0:
        return Neuron(f.lower(), scale, a)
    if f == "Pow" and scale == 1:
        return Neuron("power", a, b, parameter)
    if f == "Exp" and scale == 1:
        return Neuron("exponential", a, b)
    if f == "Log" and 0.01 < abs(scale) < 100:
        return Neuron("logarithm", a, b, -1 if scale == 1 else math.exp(1 / scale))
    return None
