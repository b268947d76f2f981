"""Palettes in ONNX, which has no op for them.

The indices are one stream of bits, lowest first. Standard ops unpack them from constants, which a
runtime does once, as it loads the model:

    bytes, by threes → 24-bit words → indices → Gather from the palette → Mul by the scales

The 8-bit weights of a float layer are a Cast and that Mul. Behind a DequantizeLinear, ONNX Runtime
would expand a convolution's on every run, and round a matrix product's input to 8 bits too.
"""

import math

import numpy as np
import onnx_ir as ir

from normfold.runtime.base.types import Array
from normfold.runtime.formats.coreml.blob import unpack_bits
from normfold.runtime.graph.builder import builder_before
from normfold.runtime.graph.edits import supersede
from normfold.runtime.graph.palettes import want_palettes
from normfold.runtime.graph.values import constant, maker, op, operand


def unpacking_steps(bits: int, shape: tuple[int, ...]) -> list[tuple[str, list[Array]]]:
    """The ops from the bytes, as int32, to the indices, each with its further operands."""
    return [
        ("MatMul", [np.array([[1], [1 << 8], [1 << 16]], np.int32)]),
        ("Div", [(1 << np.arange(0, 24, bits)).astype(np.int32)]),
        ("Mod", [np.array(1 << bits, np.int32)]),
        ("Reshape", [np.array([-1], np.int64)]),
        ("Slice", [np.array([0], np.int64), np.array([math.prod(shape)], np.int64)]),
        ("Reshape", [np.array(shape, np.int64)]),
    ]


def read_palettes(graph: ir.Graph) -> None:
    """Turn each unpacking into the 8-bit weights that it stands for, so that they stay small."""
    for node in list(graph.all_nodes()):
        if op(node) != "Mul" or (first := maker(node.inputs[0])) is None:
            continue
        codes = _codes(first) if op(first) == "Gather" else None
        codes = constant(first.inputs[0]) if op(first) == "Cast" else codes
        if codes is not None and codes.dtype == np.int8 and _dequantise(node, codes):
            want_palettes(graph)


def _codes(gather: ir.Node) -> Array | None:
    entries, reshape = constant(gather.inputs[0]), maker(operand(gather, 1))
    if entries is None or entries.shape not in ((4,), (8,), (16,), (64,)) or reshape is None:
        return None
    sizes = constant(operand(reshape, 1))
    if sizes is None or sizes.ndim != 1 or sizes.dtype != np.int64 or (sizes < 1).any():
        return None
    bits, shape = len(entries).bit_length() - 1, tuple(sizes.tolist())
    if math.prod(shape) >= 2**62 or not np.isin(entries, np.arange(-128, 128)).all():
        return None
    node: ir.Node | None = reshape
    for kind, wanted in reversed(unpacking_steps(bits, shape)):
        if node is None or op(node) != kind or len(node.inputs) != 1 + len(wanted):
            return None
        found = (constant(value) for value in node.inputs[1:])
        if not all(
            a is not None and np.array_equal(a, b) for a, b in zip(found, wanted, strict=True)
        ):
            return None
        node = maker(node.inputs[0])
    if node is None or op(node) != "Cast" or node.attributes.get_int("to") != ir.DataType.INT32:
        return None
    packed, count = constant(node.inputs[0]), math.prod(shape)
    if packed is None or packed.dtype != np.uint8 or packed.shape != (-(-count * bits // 24), 3):
        return None
    indices = unpack_bits(packed.ravel()[: -(-count * bits // 8)], bits, count)
    return np.asarray(entries.astype(np.int8)[indices]).reshape(shape)


def _dequantise(product: ir.Node, codes: Array) -> bool:
    scale, result = constant(operand(product, 1)), product.outputs[0]
    if scale is None or scale.ndim != codes.ndim or not codes.ndim or scale.dtype.kind not in "fV":
        return False
    axis = int(np.argmax(scale.shape))
    if scale.size != scale.shape[axis] or scale.size not in (1, codes.shape[axis]):
        return False
    scale = scale.ravel() if scale.size > 1 else scale.reshape(())
    weights = builder_before(product).op("DequantizeLinear", codes, scale, axis=axis)
    weights.dtype, weights.shape = ir.DataType.from_numpy(scale.dtype), ir.Shape(codes.shape)
    supersede(result, weights)
    return True
