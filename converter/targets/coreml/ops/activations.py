"""Activations. Those that are neurons take their Core ML form from the table of neurons."""

import numpy as np
import onnx_ir as ir

from normfold.converter.targets.coreml import mil
from normfold.converter.targets.coreml.mil import Var, mb, scalar
from normfold.converter.targets.coreml.ops.elementwise import Lower
from normfold.converter.targets.coreml.sizes import known, reshape
from normfold.runtime.graph.neurons import Neuron


def apply(neuron: Neuron, x: Var) -> Var:
    if neuron.name == "prelu":
        slopes = neuron.coefficients()[0]
        return _prelu(
            x, mil.const(mil.rounded(slopes, mil.dtype(x)).reshape(-1, *[1] * (x.rank - 2)))
        )
    return neuron.to_coreml(mb, x, mil.dtype(x).type)


def neuron(name: str, **defaults: float) -> Lower:
    """An op that is one neuron; its attributes, in order, are the neuron's parameters."""

    def lower(node: ir.Node, x: Var) -> Var:
        parameters = [node.attributes.get_float(key, value) for key, value in defaults.items()]
        return apply(Neuron(name, *parameters), x)

    return lower


def relu(node: ir.Node, x: Var) -> Var:
    return apply(Neuron("relu"), x) if mil.is_float(x) else mb.maximum(x=x, y=0)


def gelu(node: ir.Node, x: Var) -> Var:
    if node.attributes.get_string("approximate", "none") == "tanh":
        return mb.gelu(x=x, mode="TANH_APPROXIMATION")
    return apply(Neuron("gelu"), x)


def prelu(node: ir.Node, x: Var, slope: Var) -> Var:
    return _prelu(x, slope)


def _prelu(x: Var, slope: Var) -> Var:
    if slope.val is not None and mil.is_float(x):
        slopes = np.ravel(slope.val)
        if (slopes == slopes[0]).all():
            return apply(Neuron("relu", float(slopes[0])), x)
        aligned = [1] * (x.rank - slope.rank) + known(slope)
        if x.rank == 4 and aligned[1] == slopes.size == known(x)[1]:  # All that MIL's op takes.
            return mb.prelu(x=x, alpha=reshape(slope, [-1]))
    zero = scalar(0, x)
    return mb.add(x=mb.maximum(x=x, y=zero), y=mb.mul(x=mb.minimum(x=x, y=zero), y=slope))


def clip(node: ir.Node, x: Var, low: Var = None, high: Var = None) -> Var:
    if mil.is_float(x) and all(end is not None and end.val is not None for end in (low, high)):
        ends = mil.wide(low).item(), mil.wide(high).item()
        if ends == (0, 6):
            return apply(Neuron("relun", 0, 6), x)
        if -np.inf < ends[0] < ends[1] < np.inf:
            return mb.clip(x=x, alpha=ends[0], beta=ends[1])
    if low is not None:
        x = mb.maximum(x=x, y=reshape(low, []))
    return x if high is None else mb.minimum(x=x, y=reshape(high, []))


def selu(node: ir.Node, x: Var) -> Var:
    y = apply(Neuron("elu", node.attributes.get_float("alpha", 1.6732632423543772)), x)
    return mb.mul(x=y, y=node.attributes.get_float("gamma", 1.0507009873554805))


def celu(node: ir.Node, x: Var) -> Var:
    """alpha elu(x / alpha)"""
    alpha = node.attributes.get_float("alpha", 1.0)
    if alpha < 0:
        raise mil.Unsupported("its alpha is negative")
    return mb.mul(x=apply(Neuron("elu"), mb.mul(x=x, y=1 / alpha)), y=alpha)


def mish(node: ir.Node, x: Var) -> Var:
    return mb.mul(x=x, y=mb.tanh(x=apply(Neuron("softplus"), x)))


def swish(node: ir.Node, x: Var) -> Var:
    if (alpha := node.attributes.get_float("alpha", 1.0)) == 1:
        return apply(Neuron("silu"), x)
    return mb.mul(x=x, y=mb.sigmoid(x=mb.mul(x=x, y=alpha)))


def thresholded_relu(node: ir.Node, x: Var) -> Var:
    # MIL's op of this name keeps x at the threshold itself, and ONNX's does not.
    above = mb.greater(x=x, y=node.attributes.get_float("alpha", 1.0))
    return mb.select(cond=above, a=x, b=0.0)


def shrink(node: ir.Node, x: Var) -> Var:
    outside = mb.greater(x=mb.abs(x=x), y=node.attributes.get_float("lambd", 0.5))
    bias = mb.mul(x=mb.sign(x=x), y=node.attributes.get_float("bias", 0.0))
    return mb.select(cond=outside, a=mb.sub(x=x, y=bias), b=0.0)


def softmax(node: ir.Node, x: Var) -> Var:
    return mb.softmax(x=x, axis=node.attributes.get_int("axis", -1) % x.rank)


def log_softmax(node: ir.Node, x: Var) -> Var:
    # The log of a softmax would be -inf wherever the softmax underflows.
    axes = [node.attributes.get_int("axis", -1) % x.rank]
    x = mb.sub(x=x, y=mb.reduce_max(x=x, axes=axes, keep_dims=True))
    return mb.sub(x=x, y=mb.reduce_log_sum_exp(x=x, axes=axes, keep_dims=True))
