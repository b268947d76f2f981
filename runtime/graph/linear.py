"""Conv, ConvTranspose, Gemm and MatMul with constant weights, read as one kind of layer."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from normfold.runtime.base.types import Array
from normfold.runtime.graph.ops import LINEAR
from normfold.runtime.graph.quantised import Quantised, read_quantised
from normfold.runtime.graph.values import constant, is_constant, label, op, operand, operands


@dataclass(frozen=True)
class Linear:
    """y = alpha · W x + bias. Axes count from the end, so that x's rank need not be known."""

    node: ir.Node
    slot: int
    """The input that holds x: 1 in MatMul(W, x), and otherwise 0."""
    shape: tuple[int, ...]
    """The shape in which W is stored."""
    groups: int
    transposed: bool
    """Whether W is stored with input channels before output channels."""
    in_axis: int
    out_axis: int
    quantised: Quantised | None

    @property
    def x(self) -> ir.Value:
        return operands(self.node)[self.slot]

    @property
    def weight_slot(self) -> int:
        return 1 - self.slot

    @property
    def inputs(self) -> int:
        return self.shape[0] if self.transposed else self.shape[1] * self.groups

    @property
    def outputs(self) -> int:
        return self.shape[1] * self.groups if self.transposed else self.shape[0]

    @property
    def alpha(self) -> float:
        return self.node.attributes.get_float("alpha", 1.0)

    @property
    def quantised_by_output(self) -> bool:
        """Whether W is quantised so that its scales can take a factor for each output channel."""
        if self.quantised is None or (self.transposed and self.groups > 1):
            return False
        return self.quantised.axis in (None, int(self.transposed))

    def weights(self) -> Array:
        """W as it is stored or, if it is quantised, in float64."""
        array = _real_constant(self.node.inputs[self.weight_slot])
        assert array is not None
        return array

    def grouped(self, weights: Array) -> Array:
        """A view of an array laid out like W, as (group, output, input, *kernel)."""
        view = weights.reshape(self.groups, -1, *weights.shape[1:])
        return view.swapaxes(1, 2) if self.transposed else view

    def requantised(self, factors: Array) -> ir.Value:
        """New quantised weights in front of the node, with a factor on each output channel."""
        assert self.quantised and self.quantised_by_output
        name = f"{label(self.node)}.weight"
        return self.quantised.write(self.node, factors, int(self.transposed), name)

    def bias(self) -> Array | None:
        """What is added, in float64 with the outputs on its last axis; None if it is computed."""
        given = operand(self.node, 2)
        bias = np.zeros(1) if given is None else _real_constant(given)
        if bias is None or bias.shape[-1:] not in ((), (1,), (self.outputs,)):
            return None
        beta = self.node.attributes.get_float("beta", 1.0)
        return bias.astype(np.float64) * beta + np.zeros(self.outputs)


def read_linear(node: ir.Node) -> Linear | None:
    """The layer that a node is; None for another op, or for weights that are not a layer's."""
    kind, attributes = op(node), node.attributes
    if kind not in LINEAR:
        return None
    slot = int(kind == "MatMul" and _is_stored(node.inputs[0]))
    x, weight = node.inputs[slot], node.inputs[1 - slot]
    if x is None or weight is None or weight.shape is None or not _is_stored(weight):
        return None
    shape, groups = weight.shape.numpy(), attributes.get_int("group", 1)
    if len(shape) < 2 or 0 in shape or groups < 1 or shape[0] % groups:
        return None
    if kind == "MatMul":
        if len(shape) != 2 or (slot and len(x.shape or ()) < 2):
            return None
        transposed, in_axis, out_axis = not slot, -1 - slot, -1 - slot
    elif kind == "Gemm":
        transposed, out_axis = not attributes.get_int("transB", 0), -1
        in_axis = -2 if attributes.get_int("transA", 0) else -1
    else:
        transposed, in_axis, out_axis = kind == "ConvTranspose", 1 - len(shape), 1 - len(shape)
    return Linear(node, slot, shape, groups, transposed, in_axis, out_axis, read_quantised(weight))


def _is_stored(value: ir.Value | None) -> bool:
    return is_constant(value) or read_quantised(value) is not None


def _real_constant(value: ir.Value | None) -> Array | None:
    quantised = read_quantised(value)
    return constant(value) if quantised is None else quantised.dequantised()
