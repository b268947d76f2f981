"""Fitting a graph's quantised tensors to what Core ML can keep, before anything is folded."""

import numpy as np
import onnx_ir as ir

from normfold.converter.targets.coreml import mil
from normfold.converter.targets.coreml.lowerings import LOWERINGS
from normfold.runtime.base.types import Array
from normfold.runtime.graph.builder import builder_before
from normfold.runtime.graph.edits import alias, set_inputs
from normfold.runtime.graph.ops import LINEAR
from normfold.runtime.graph.packed import PackedForm, remember_packed
from normfold.runtime.graph.quantised import BYTES, dequantise_table, expanded, read_quantised
from normfold.runtime.graph.values import attribute, constant, is_constant, op, operands


def fit_quantised(model: ir.Model, version: int) -> list[str]:
    """Leave a DequantizeLinear on a constant only where it can be saved as 8-bit weights."""
    for node in list(model.graph.all_nodes()):
        if op(node) == "DequantizeLinear":
            dequantise_table(node)
    lost = 0
    for node in list(model.graph.all_nodes()):
        if op(node) != "DequantizeLinear" or not is_constant(node.inputs[0]):
            continue
        if version >= mil.IOS16 and _fit_codes(node):
            continue
        if (array := expanded(node)) is not None:
            kept = version >= mil.IOS18 and _remember_blocks(model.graph, node, array)
            lost += array.ndim > 1 and not kept
            alias(node.outputs[0], builder_before(node).constant(array, str(node.outputs[0].name)))
    if not lost:
        return []
    why = (
        "Core ML has 8-bit weights only from iOS16 (--minimum-os)"
        if version < mil.IOS16
        else "they are in blocks (which iOS18 has), wider than 8 bits, or read by an op that needs "
        "plain numbers"
    )
    return [f"{lost} of the quantised weights are saved as floats: {why}."]


def _remember_blocks(graph: ir.Graph, node: ir.Node, array: Array) -> bool:
    """Whether weights with a scale for each block can be saved so, as their layer will lie."""
    given = dict(zip(("data", "scale", "offset"), map(constant, operands(node)), strict=False))
    arrays = {name: x for name, x in given.items() if x is not None}
    kind, block = arrays["data"].dtype.name.upper(), node.attributes.get_int("block_size", 0)
    if not block or kind not in ("INT4", "UINT4", "INT8", "UINT8") or len(arrays) < len(given):
        return False
    if array.shape[node.attributes.get_int("axis", 1)] % block:
        return False
    flipped = any(
        (op(reader), slot) in (("Gemm", 1), ("MatMul", 1)) and not attribute(reader, "transB", 0)
        for reader, slot in node.outputs[0].uses()
    )
    byte = np.uint8 if kind.startswith("U") else np.int8
    arguments: dict[str, tuple[Array, str] | PackedForm] = {
        name: (x.astype(np.float32), "FLOAT32") if name == "scale" else (x.astype(byte), kind)
        for name, x in ((name, x.T if flipped else x) for name, x in arrays.items())
    }
    form = PackedForm("constexpr_blockwise_shift_scale", arguments)
    remember_packed(graph, array.T if flipped else array, form)
    return True


def _fit_codes(node: ir.Node) -> bool:
    """Whether the weights can stay quantised. Codes of fewer bits are given a byte each."""
    weights = read_quantised(node.outputs[0])
    if weights is None or weights.codes.ndim == 0:
        return False
    if any(_needs_numbers(*use) for use in node.outputs[0].uses()):
        return False
    if weights.codes.dtype not in BYTES and weights.codes.itemsize == 1:
        arrays = weights.codes.astype(np.int8), weights.scale, weights.zero.astype(np.int8)
        set_inputs(node, list(map(builder_before(node).constant, arrays)))
    return weights.codes.itemsize == 1


def _needs_numbers(reader: ir.Node, slot: int) -> bool:
    lowering = LOWERINGS.get(op(reader) or "")
    is_bias = op(reader) in LINEAR and slot == 2
    return is_bias or (lowering is not None and slot in lowering.constant)
