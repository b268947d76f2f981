"""What gradient rules write on: new nodes, and the gradient found so far for each value."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.base.types import Array
from normfold.runtime.graph.builder import Builder, Operand, Tensor
from normfold.runtime.graph.values import constant, fixed_shape, label, operand

Grads = tuple[ir.Value | None, ...]
"""One for each leading input; None where it is zero or not wanted."""

Rule = Callable[["Tape", ir.Node, ir.Value], Grads]


class Tape(Builder):
    """Its nodes and constants belong to no graph: the executor deals them out to its sessions."""

    def __init__(self, active: set[ir.Value], names: set[str | None] | None = None) -> None:
        """A tape for the body of another's loop shares its `names`."""
        super().__init__(ir.Graph([], [], nodes=[]), "normfold.tape")
        self.names = set() if names is None else names
        self.nodes: list[ir.Node] = []
        self.gradients: dict[ir.Value, ir.Value] = {}
        self._active = active

    def _place(self, node: ir.Node) -> None:
        self.nodes.append(node)

    def constant(self, array: Array, name: str = "") -> ir.Value:
        tensor = ir.tensor(np.asarray(array, order="C"))
        return ir.val(self.unique(name), tensor.dtype, array.shape, const_value=tensor)

    def wants(self, value: ir.Value | None) -> bool:
        """Whether a trainable weight lies below a value."""
        return value in self._active

    def product(self, first: ir.Value, *factors: Operand) -> ir.Value:
        for factor in factors:
            if not (isinstance(factor, float) and factor == 1):
                first = self.op("Mul", first, factor)
        return first

    def mask(self, comparison: str, a: Operand, b: Operand) -> ir.Value:
        """1 where the comparison holds, else 0."""
        return self.op("Cast", self.op(comparison, a, b), to=ir.DataType.FLOAT)

    def nonzero(self, value: ir.Value) -> ir.Value:
        """The value with 1 for each 0, so that it can divide."""
        return self.op("Add", value, self.mask("Equal", value, 0.0))

    def zeros(self, sizes: Sequence[int]) -> ir.Value:
        return self.op("ConstantOfShape", sizes)

    def reshape(self, value: Tensor, sizes: Sequence[int]) -> ir.Value:
        return self.op("Reshape", value, sizes, allowzero=1)

    def transpose(self, value: ir.Value, order: Iterable[int]) -> ir.Value:
        return self.op("Transpose", value, perm=[int(axis) for axis in order])

    def sum(self, value: ir.Value, axes: Iterable[int]) -> ir.Value:
        """The axes stay, with size 1."""
        axes = list(axes)
        return self.op("ReduceSum", value, axes) if axes else value

    def unbroadcast(self, value: ir.Value, have: Sequence[int], want: Sequence[int]) -> ir.Value:
        """Sum a gradient over the axes along which an operand of shape `want` was broadcast."""
        if tuple(have) == tuple(want):
            return value
        padded = [1] * (len(have) - len(want)) + list(want)
        axes = [axis for axis, size in enumerate(have) if size != padded[axis]]
        return self.reshape(self.sum(value, axes), want)

    def gradient(self, value: ir.Value) -> ir.Value:
        return self.gradients[value] if value in self.gradients else self.zeros(shape(value))

    def accumulate(self, value: ir.Value, gradient: ir.Value) -> None:
        gradient.type, gradient.shape = value.type, value.shape
        if value in self.gradients:
            gradient = self.op("Add", self.gradients[value], gradient, like=value)
        self.gradients[value] = gradient


def shape(value: ir.Value | None) -> tuple[int, ...]:
    assert value is not None
    if (sizes := fixed_shape(value)) is None:
        raise NormfoldError(
            f"Cannot tune this model: '{value.name}' is not a tensor of a fixed size, "
            "even for samples of one size."
        )
    return sizes


def setting(node: ir.Node, slot: int) -> list[Any] | None:
    """An input that configures an op, such as its axes; None where it is absent or empty."""
    if (value := operand(node, slot)) is None:
        return None
    if (array := constant(value)) is None:
        raise no_rule(node, f"its input '{value.name}' is computed while the model runs")
    return array.ravel().tolist() or None


def no_rule(node: ir.Node, reason: str) -> NormfoldError:
    return NormfoldError(
        f"Cannot train through {node.op_type} '{label(node)}': {reason}. "
        "`normfold adapt` needs no gradients."
    )
