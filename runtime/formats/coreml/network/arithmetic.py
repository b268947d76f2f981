"""Readings of the layers that compute without weights.

Every blob of a network is a float: truth is 1.0 or 0.0, and an index is a whole number.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from normfold.runtime.formats.coreml.builder import Unreadable, positive, rank
from normfold.runtime.formats.coreml.features import enum_name
from normfold.runtime.formats.coreml.mil import elementwise, norms
from normfold.runtime.formats.coreml.mil.table import READINGS
from normfold.runtime.formats.coreml.network.blobs import Net
from normfold.runtime.formats.coreml.network.weights import weights
from normfold.runtime.graph.builder import Tensor

LayerReading = Callable[..., Any]

_ACTIVATIONS = {
    "ELU": "elu", "ReLU": "relu", "leakyReLU": "leaky_relu", "linear": "linear_activation",
    "scaledTanh": "scaled_tanh", "sigmoid": "sigmoid", "sigmoidHard": "sigmoid_hard",
    "softplus": "softplus", "softsign": "softsign", "tanh": "tanh",
    "thresholdedReLU": "thresholded_relu",
}  # fmt: skip
_REDUCE_AXES = {"CHW": [-3, -2, -1], "HW": [-2, -1], "C": [-3], "H": [-2], "W": [-1]}
_REDUCE_MODES = {
    "SUM": "ReduceSum", "AVG": "ReduceMean", "PROD": "ReduceProd", "LOGSUM": "ReduceSum",
    "SUMSQUARE": "ReduceSumSquare", "L1": "ReduceL1", "L2": "ReduceL2", "MAX": "ReduceMax",
    "MIN": "ReduceMin",
}  # fmt: skip


def activation(net: Net, p: Any, x: Tensor) -> Tensor:
    b, kind = net.b, p.WhichOneof("NonlinearityType")
    if kind is None:
        raise Unreadable("of an unknown kind")
    own = getattr(p, kind)
    if kind in _ACTIVATIONS:
        numbers = {field.name: getattr(own, field.name) for field in own.DESCRIPTOR.fields}
        return _as_tensor(READINGS[_ACTIVATIONS[kind]](b, x, **numbers))

    def channelwise(stored: Any) -> Tensor:
        return elementwise.per_channel(b, weights(stored), x, net.channel_axis(x))

    if kind == "PReLU":
        return b.op("PRelu", x, channelwise(own.alpha))
    y = b.op("Softplus", b.op("Mul", x, channelwise(own.beta)))
    return b.op("Mul", y, channelwise(own.alpha))


def _as_tensor(result: Any) -> Tensor:
    assert isinstance(result, Tensor)
    return result


def unary(net: Net, p: Any, x: Tensor) -> Tensor:
    b, epsilon = net.b, p.epsilon or 1e-6
    x = elementwise.linear_activation(b, x, p.scale or 1.0, p.shift)
    functions: dict[str, Callable[[], Tensor]] = {
        "SQRT": lambda: b.op("Sqrt", x),
        "RSQRT": lambda: elementwise.rsqrt(b, x, epsilon),
        "INVERSE": lambda: elementwise.inverse(b, x, epsilon),
        "POWER": lambda: b.op("Pow", x, p.alpha),
        "EXP": lambda: b.op("Exp", x),
        "LOG": lambda: b.op("Log", b.op("Add", x, epsilon)),
        "ABS": lambda: b.op("Abs", x),
        "THRESHOLD": lambda: elementwise.threshold(b, x, p.alpha),
    }
    return functions[enum_name(p, "type")]()


def plain(op_type: str) -> LayerReading:
    return lambda net, p, x: net.b.op(op_type, x)


def like(mil_op: str, **fields: str) -> LayerReading:
    """A layer that is a MIL op, given the layer's field for each of the op's parameters."""

    def reading(net: Net, p: Any, *inputs: Tensor) -> Any:
        arguments = {name: _field(p, field) for name, field in fields.items()}
        result = READINGS[mil_op](net.b, *inputs, **arguments)
        return net.b.cast(result, np.float32) if isinstance(result, Tensor) else result

    return reading


def _field(p: Any, name: str) -> Any:
    value = getattr(p, name)
    if p.DESCRIPTOR.fields_by_name[name].enum_type is not None:
        return enum_name(p, name)
    return value if isinstance(value, int | float) else list(value)


def combined(op_type: str) -> LayerReading:
    """Any number of blobs, or one blob and the layer's `alpha`."""

    def reading(net: Net, p: Any, first: Tensor, *rest: Tensor) -> Tensor:
        if not rest and hasattr(p, "alpha"):
            return net.b.op(op_type, first, p.alpha)
        return functools.reduce(lambda x, y: net.b.op(op_type, x, y), net.alike([first, *rest]))

    return reading


def average(net: Net, p: Any, *blobs: Tensor) -> Tensor:
    return net.b.op("Div", combined("Add")(net, p, *blobs), float(len(blobs)))


def compared(mil_op: str) -> LayerReading:
    def reading(net: Net, p: Any, x: Tensor, y: Tensor | None = None) -> Tensor:
        y = np.array(p.alpha, np.float32) if y is None else y
        return net.b.cast(_as_tensor(READINGS[mil_op](net.b, x, y)), np.float32)

    return reading


def logical(op_type: str) -> LayerReading:
    def reading(net: Net, p: Any, *blobs: Tensor) -> Tensor:
        return net.b.cast(net.b.op(op_type, *(net.b.cast(x, bool) for x in blobs)), np.float32)

    return reading


def where(net: Net, p: Any, condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    return net.b.op("Where", net.b.cast(condition, bool), x, y)


def softmax(net: Net, p: Any, x: Tensor) -> Tensor:
    return norms.softmax(net.b, x, net.channel_axis(x))


def lrn(net: Net, p: Any, x: Tensor) -> Tensor:
    numbers = p.localSize, p.alpha, p.beta, p.k or 1.0
    return net.on_images(x, lambda x: norms.local_response_norm(net.b, x, *numbers))


def l2_normalize(net: Net, p: Any, x: Tensor) -> Tensor:
    return norms.l2_norm(net.b, net.lift(x), p.epsilon or 1e-6)


def mean_variance_normalize(net: Net, p: Any, x: Tensor) -> Tensor:
    x, axes = net.lift(x), [-3, -2, -1] if p.acrossChannels else [-2, -1]
    if p.normalizeVariance:
        return norms.layer_norm(net.b, x, axes, epsilon=p.epsilon or 1e-6)
    return net.b.op("Sub", x, net.b.op("ReduceMean", x, axes))


def dot(net: Net, p: Any, x: Tensor, y: Tensor) -> Tensor:
    b, (x, y) = net.b, net.alike([x, y])
    axes = [net.channel_axis(x)]
    product = b.op("ReduceSum", b.op("Mul", x, y), axes)
    if not p.cosineSimilarity:
        return product
    return b.op("Div", product, b.op("Mul", b.op("ReduceL2", x, axes), b.op("ReduceL2", y, axes)))


def reduce(net: Net, p: Any, x: Tensor) -> Tensor:
    b, x, mode = net.b, net.lift(x), enum_name(p, "mode")
    axes = [positive(axis, rank(x)) for axis in _REDUCE_AXES[enum_name(p, "axis")]]
    if mode == "ARGMAX":
        (axis,) = axes
        return b.cast(b.op("ArgMax", x, axis=axis), np.float32)
    if mode == "LOGSUM":
        x = elementwise.log(b, x, p.epsilon or 1e-6)
    return norms.reduction(_REDUCE_MODES[mode])(b, x, axes, True)


def reduction(op_type: str) -> LayerReading:
    def reading(net: Net, p: Any, x: Tensor) -> Tensor:
        return norms.reduction(op_type)(net.b, x, None if p.reduceAll else list(p.axes), p.keepDims)

    return reading


def extreme_index(op_type: str) -> LayerReading:
    def reading(net: Net, p: Any, x: Tensor) -> Tensor:
        y = net.b.op(op_type, x, axis=positive(p.axis, rank(x)), keepdims=int(not p.removeDim))
        return net.b.cast(y, np.float32)

    return reading


def cumulative_sum(net: Net, p: Any, x: Tensor, axis: Tensor | None = None) -> Tensor:
    if axis is None:
        return norms.cumsum(net.b, x, p.axis, p.excludeFinalSum, p.reverse)
    along = net.b.cast(net.b.reshape(axis, []), np.int64)
    return net.b.op("CumSum", x, along, exclusive=int(p.excludeFinalSum), reverse=int(p.reverse))
