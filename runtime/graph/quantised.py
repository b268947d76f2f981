"""Weights that are stored as integers, behind a DequantizeLinear node."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from normfold.runtime.base.types import Array
from normfold.runtime.graph.builder import builder_before
from normfold.runtime.graph.edits import supersede
from normfold.runtime.graph.values import constant, is_constant, maker, op, operand

BYTES = (np.dtype(np.int8), np.dtype(np.uint8))


@dataclass(frozen=True)
class Quantised:
    """real = (codes − zero) · scale. `axis` is None where one scale serves the whole tensor."""

    node: ir.Node
    codes: Array
    scale: Array
    zero: Array
    axis: int | None

    def spread(self, parameter: Array) -> Array:
        """An array like the scales, shaped to broadcast against the codes."""
        return parameter.reshape([-1 if a == self.axis else 1 for a in range(self.codes.ndim)])

    def dequantised(self) -> Array:
        steps = self.codes.astype(np.float64) - self.spread(self.zero.astype(np.float64))
        return np.asarray(steps * self.spread(self.scale.astype(np.float64)))

    def can_take(self, factors: Array) -> bool:
        """Whether the scales, times these factors, are still normal numbers of their type."""
        scale = np.abs(self.scale.astype(np.float64) * factors)[factors != 0]
        dtype = ir.DataType.from_numpy(self.scale.dtype)
        return bool(((scale >= float(dtype.tiny)) & (scale <= float(dtype.max))).all())

    def write(self, before: ir.Node, factors: Array, axis: int, name: str) -> ir.Value:
        """A new DequantizeLinear, whose slices along `axis` are `factors` times as large.

        Many back ends want positive scales, so zeros and signs go to the codes where they can.
        """
        codes = np.moveaxis(self.codes, axis, 0).astype(np.int64)
        zero = np.broadcast_to(self.zero, factors.shape)
        middle = zero.astype(np.int64).reshape(-1, *[1] * (codes.ndim - 1))
        mirrored = 2 * middle - codes
        exact = mirrored.astype(self.codes.dtype).astype(np.int64) == mirrored
        flip = (factors < 0) & exact.reshape(len(codes), -1).all(axis=1)
        if flip.any() and codes.size > 2048 and len(np.unique(codes)) <= 64:
            flip[:] = False  # A palette would need twice the entries.
        codes[flip], codes[factors == 0] = mirrored[flip], middle[factors == 0]
        factors = np.where(factors == 0, 1.0, np.where(flip, -factors, factors))
        build = builder_before(before)
        arrays = {
            "codes": np.moveaxis(codes, 0, axis).astype(self.codes.dtype),
            "scale": (self.scale.astype(np.float64) * factors).astype(self.scale.dtype),
            "zero": zero,
        }
        inputs = [build.constant(array, f"{name}.{role}") for role, array in arrays.items()]
        attributes: dict[str, Any] = {**self.node.attributes, "axis": axis}
        like = self.node.outputs[0]
        return build.op("DequantizeLinear", *inputs, name=name, like=like, **attributes)


def read_quantised(value: ir.Value | None) -> Quantised | None:
    node = maker(value)
    if (
        node is None
        or op(node) != "DequantizeLinear"
        or node.attributes.get_int("block_size", 0) > 0
    ):
        return None
    codes, scale, given = constant(node.inputs[0]), constant(node.inputs[1]), operand(node, 2)
    if codes is None or scale is None or not ir.DataType.from_numpy(codes.dtype).is_integer():
        return None
    zero = np.zeros(scale.shape, codes.dtype) if given is None else constant(given)
    if zero is None or zero.size != scale.size:
        return None
    if scale.size == 1:
        return Quantised(node, codes, scale.reshape(()), zero.reshape(()), None)
    axis = node.attributes.get_int("axis", 1)
    if not -codes.ndim <= axis < codes.ndim or scale.shape != (codes.shape[axis],):
        return None
    return Quantised(node, codes, scale, zero.ravel(), axis % codes.ndim)


def expanded(node: ir.Node) -> Array | None:
    """The result of any DequantizeLinear of constants, blocks and 8-bit floats included."""
    codes, scale, given = constant(node.inputs[0]), constant(node.inputs[1]), operand(node, 2)
    zero = np.zeros(()) if given is None else constant(given)
    if codes is None or scale is None or zero is None:
        return None
    axis, block = node.attributes.get_int("axis", 1), node.attributes.get_int("block_size", 0)

    def spread(parameter: Array) -> Array:
        parameter = parameter.astype(np.float32)
        if parameter.size == 1:
            return parameter.reshape(())
        if block:
            return np.take(parameter, np.arange(codes.shape[axis]) // block, axis)
        return parameter.reshape(-1, *[1] * (codes.ndim - 1 - axis % codes.ndim))

    kind = node.outputs[0].dtype
    with np.errstate(over="ignore"):
        real = (codes.astype(np.float32) - spread(zero)) * spread(scale)
        return np.asarray(real, scale.dtype if kind is None else kind.numpy())


def transpose_codes(transpose: ir.Node) -> None:
    """Replace a Transpose of quantised weights with weights that are stored in that order."""
    weights, result = read_quantised(transpose.inputs[0]), transpose.outputs[0]
    if weights is None:
        return
    order = list(transpose.attributes.get_ints("perm", range(weights.codes.ndim)[::-1]))
    if sorted(order) != list(range(weights.codes.ndim)):
        return
    b = builder_before(transpose)
    codes = b.constant(weights.codes.transpose(order), f"{result.name}.codes")
    attributes: dict[str, Any] = {**weights.node.attributes, "axis": order.index(weights.axis or 0)}
    grid = weights.node.inputs[1:]
    supersede(result, b.op("DequantizeLinear", codes, *grid, like=result, **attributes))


def dequantise_table(node: ir.Node) -> None:
    """Quantisers look rows up and then dequantise them. This dequantises the whole table first."""
    gather, scale = maker(node.inputs[0]), constant(node.inputs[1])
    if gather is None or op(gather) != "Gather" or not is_constant(gather.inputs[0]):
        return
    zero = operand(node, 2)
    if scale is None or scale.size != 1 or not (zero is None or is_constant(zero)):
        return
    b, (codes, indices) = builder_before(node), gather.inputs
    b.inferring = True
    table = b.op("DequantizeLinear", codes, *node.inputs[1:])
    axis = gather.attributes.get_int("axis", 0)
    supersede(node.outputs[0], b.op("Gather", table, indices, axis=axis))
