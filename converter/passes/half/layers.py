"""Ops with constant weights, which can give any factor to a channel and take any back."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from normfold.converter.passes.half.channels import (
    WHOLE,
    Channels,
    channels_on,
    rank,
    usual_channels,
)
from normfold.converter.passes.half.constants import replace_constant
from normfold.converter.passes.half.norms import norm_gain, respell_norm
from normfold.converter.passes.half.operands import is_float
from normfold.runtime.base.types import Array
from normfold.runtime.graph.values import constant

_MATRICES = ("Conv", "ConvTranspose", "Gemm", "MatMul")


@dataclass(frozen=True)
class Layer:
    """`weights` is indexed by group, output channel, input channel and place in the kernel.

    The source's channels are the layer's only if `aligned`; otherwise they share one factor.
    """

    node: ir.Node
    slot: int
    source: ir.Value
    aligned: bool
    gives: Channels
    weights: Array

    @property
    def target(self) -> ir.Value:
        return self.node.outputs[0]

    @property
    def mixes(self) -> bool:
        """Whether a result is a sum of several inputs, rather than a multiple of one."""
        return bool(self.weights[0, 0].size > 1)

    def by_input(self, numbers: Array) -> Array:
        """One number for each channel of the source, as (group, input channel)."""
        groups, _, inputs, _ = self.weights.shape
        if self.aligned:
            return numbers.reshape(groups, inputs)
        return np.full((groups, inputs), numbers.max())

    def power(self) -> Array:
        """The squared weights, summed over the kernel."""
        with np.errstate(over="ignore", under="ignore"):
            return np.asarray(np.einsum("goik,goik->goi", self.weights, self.weights))

    def spread(self, sizes: Array) -> Array:
        """The size of each output channel's sum, for independent inputs of these sizes."""
        energy = np.einsum("goi,gi->go", self.power(), self.by_input(sizes) ** 2)
        return np.asarray(np.sqrt(energy).ravel())

    def bias(self) -> Array:
        """The size of what is added to each output channel."""
        if self.node.op_type not in _MATRICES or len(self.node.inputs) < 3:
            return np.zeros(self.gives.size)
        if (bias := constant(self.node.inputs[2])) is None:
            return np.zeros(self.gives.size)
        sizes = np.abs(np.atleast_2d(bias)).max(axis=0).astype(np.float64)
        return np.broadcast_to(sizes, self.gives.size)

    def shifts(self, taken: Array, given: Array) -> Array:
        """The power of two for each weight, when source and target bear these powers."""
        groups = len(self.weights)
        return np.asarray(given.reshape(groups, -1, 1, 1) - self.by_input(taken)[:, None, :, None])


def _grouped(node: ir.Node, weights: Array) -> Array:
    """A view of a matrix op's weights in the order of `Layer.weights`."""
    if weights.ndim == 2:
        return (weights if node.attributes.get_int("transB", 0) else weights.T)[None, :, :, None]
    groups = node.attributes.get_int("group", 1)
    view = weights.reshape(groups, len(weights) // groups, weights.shape[1], -1)
    return view.swapaxes(1, 2) if node.op_type == "ConvTranspose" else view


def as_layer(node: ir.Node, known: dict[ir.Value, Channels]) -> Layer | None:
    if node.domain or node.op_type not in (*_MATRICES, "BatchNormalization", "Mul", "Div"):
        return None
    operands = {slot: value for slot, value in enumerate(node.inputs) if value is not None}
    arrays = [array for array in map(constant, operands.values()) if array is not None]
    slot = int(node.op_type == "Mul" and operands[0] not in known)
    x = operands[slot]
    if x not in known or len(arrays) != len(operands) - 1 or not is_float(node.outputs[0]):
        return None
    if not all(array.size for array in arrays):
        return None

    if node.op_type in ("Mul", "Div"):
        gives = usual_channels(node.outputs[0]) if known[x] == WHOLE else known[x]
        with np.errstate(divide="ignore"):
            factors = arrays[0] if node.op_type == "Mul" else 1 / arrays[0].astype(np.float64)
        weights = gives.largest(factors).reshape(-1, 1, 1, 1)
        return Layer(node, slot, x, gives == known[x], gives, weights)

    if node.op_type == "BatchNormalization":
        if (gain := norm_gain(node)) is None:
            return None
        weights = gain.reshape(-1, 1, 1, 1)
        if (dimensions := rank(x)) is not None:
            axis = 1 - dimensions
        elif known[x].size == gain.size:
            axis = known[x].axis
        else:
            return None
    elif node.op_type in ("Gemm", "MatMul"):
        if arrays[0].ndim != 2 or node.attributes.get_int("transA", 0) != 0:
            return None
        weights, axis = _grouped(node, arrays[0]), -1
    else:
        weights, axis = _grouped(node, arrays[0]), 1 - arrays[0].ndim
    groups, outputs, inputs, _ = weights.shape
    aligned = known[x] == channels_on(axis, groups * inputs)
    return Layer(node, slot, x, aligned, channels_on(axis, groups * outputs), weights)


def rescale_layer(layer: Layer, taken: Array, given: Array) -> None:
    """Make a layer take channels scaled by 2^taken, and give channels scaled by 2^given."""
    node = layer.node
    if node.op_type == "BatchNormalization":
        respell_norm(node, layer.by_input(taken).ravel(), given)
        return
    slot = 1 - layer.slot
    weights = constant(node.inputs[slot])
    assert weights is not None
    if node.op_type in ("Mul", "Div"):
        shifts = given - taken if node.op_type == "Mul" else taken - given
        replace_constant(node, slot, np.ldexp(weights, layer.gives.spread(shifts)))
        return
    weights = np.array(weights, order="C")
    view = _grouped(node, weights)
    np.ldexp(view, layer.shifts(taken, given), out=view)
    replace_constant(node, slot, weights)
    if given.any() and len(node.inputs) > 2 and (bias := constant(node.inputs[2])) is not None:
        replace_constant(node, 2, np.ldexp(bias, given))
