"""Ops with constant weights, which can give any factor to a channel and take any back."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from normfold.converter.passes.half.channel_axis import (
    WHOLE,
    ChannelAxis,
    channels_on,
    usual_channels,
)
from normfold.converter.passes.half.constants import replace_constant, set_input
from normfold.converter.passes.half.norms import respell_norm
from normfold.converter.passes.half.operands import is_float
from normfold.runtime.base.types import Array
from normfold.runtime.graph.linear import Linear, read_linear
from normfold.runtime.graph.norms import read_norm
from normfold.runtime.graph.values import constant, op, operand, rank


@dataclass(frozen=True)
class WeightedOp:
    """`weights` is indexed by group, output channel, input channel and place in the kernel.

    The source's channels are the layer's only if `aligned`; otherwise they share one factor.
    """

    node: ir.Node
    slot: int
    source: ir.Value
    aligned: bool
    gives: ChannelAxis
    weights: Array
    linear: Linear | None = None
    """None for a norm, a Mul or a Div, which have one weight for each channel."""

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
        bias = self.linear.bias() if self.linear else None
        return (
            np.zeros(self.gives.size) if bias is None else np.abs(np.atleast_2d(bias)).max(axis=0)
        )

    def shifts(self, taken: Array, given: Array) -> Array:
        """The power of two for each weight, when source and target bear these powers."""
        groups = len(self.weights)
        return np.asarray(given.reshape(groups, -1, 1, 1) - self.by_input(taken)[:, None, :, None])


def absorb_gemm_factors(graph: ir.Graph) -> None:
    """Move alpha and beta into the constants that they multiply, where ranges can see them."""
    for node in graph.all_nodes():
        if op(node) != "Gemm" or not is_float(node.outputs[0]):
            continue
        if (linear := read_linear(node)) and linear.quantised_by_output and linear.alpha != 1:
            set_input(node, 1, linear.requantised(np.full(linear.outputs, linear.alpha)))
            del node.attributes["alpha"]
        for name, slot in (("alpha", 1), ("beta", 2)):
            factor = node.attributes.get_float(name, 1.0)
            if factor != 1 and (array := constant(operand(node, slot))) is not None:
                replace_constant(node, slot, array * factor)
                del node.attributes[name]


def read_weighted_op(node: ir.Node, known: Mapping[ir.Value, ChannelAxis]) -> WeightedOp | None:
    if op(node) in ("Mul", "Div"):
        return _product(node, known)
    if op(node) == "BatchNormalization":
        return _norm(node, known)
    linear = read_linear(node)
    if linear is None or linear.x not in known or linear.bias() is None:
        return None
    if linear.quantised and not linear.quantised_by_output:
        return None
    # Quantised weights have no scale for each input channel, so they take one factor for all.
    taken = channels_on(linear.in_axis, linear.inputs)
    aligned = known[linear.x] == taken and not linear.quantised
    weights = _grouped(linear, linear.weights().astype(np.float32, copy=False))
    gives = channels_on(linear.out_axis, linear.outputs)
    return WeightedOp(node, linear.slot, linear.x, aligned, gives, weights, linear)


def _grouped(linear: Linear, weights: Array) -> Array:
    """A view of the weights with the kernel on one axis."""
    return linear.grouped(weights.reshape(*weights.shape[:2], -1))


def _product(node: ir.Node, known: Mapping[ir.Value, ChannelAxis]) -> WeightedOp | None:
    slot = int(node.op_type == "Mul" and node.inputs[0] not in known)
    x, factors = node.inputs[slot], constant(node.inputs[1 - slot])
    if x is None or x not in known or factors is None or not factors.size:
        return None
    gives = usual_channels(node.outputs[0]) if known[x] == WHOLE else known[x]
    with np.errstate(divide="ignore"):
        factors = factors if node.op_type == "Mul" else 1 / factors.astype(np.float64)
    weights = gives.largest(factors).reshape(-1, 1, 1, 1)
    return WeightedOp(node, slot, x, gives == known[x], gives, weights)


def _norm(node: ir.Node, known: Mapping[ir.Value, ChannelAxis]) -> WeightedOp | None:
    x, norm = node.inputs[0], read_norm(node)
    if x is None or x not in known or norm is None or not (gain := norm.scale).size:
        return None
    if (dimensions := rank(x)) is None and known[x].size != gain.size:
        return None
    gives = channels_on(known[x].axis if dimensions is None else 1 - dimensions, gain.size)
    return WeightedOp(node, 0, x, gives == known[x], gives, gain.reshape(-1, 1, 1, 1))


def rescale_layer(layer: WeightedOp, taken: Array, given: Array) -> None:
    """Make a layer take channels scaled by 2^taken, and give channels scaled by 2^given."""
    node, linear = layer.node, layer.linear
    if node.op_type == "BatchNormalization":
        respell_norm(node, layer.by_input(taken).ravel(), given)
        return
    if linear is None:
        factors = constant(node.inputs[1 - layer.slot])
        assert factors is not None
        shifts = given - taken if node.op_type == "Mul" else taken - given
        replace_constant(node, 1 - layer.slot, np.ldexp(factors, layer.gives.spread(shifts)))
        return
    if linear.quantised:
        set_input(node, linear.weight_slot, linear.requantised(np.ldexp(1.0, given - taken[0])))
    else:
        weights = np.array(linear.weights(), order="C")
        view = _grouped(linear, weights)
        np.ldexp(view, layer.shifts(taken, given), out=view)
        replace_constant(node, linear.weight_slot, weights)
    if given.any() and operand(node, 2) is not None and (bias := linear.bias()) is not None:
        replace_constant(node, 2, np.ldexp(bias, given))
        node.attributes.pop("beta", None)
