"""Fitting a graph's quantised tensors to what Core ML can keep, before anything is folded."""

import numpy as np
import onnx_ir as ir

from normfold.converter.targets.coreml import mil
from normfold.converter.targets.coreml.lowerings import LOWERINGS
from normfold.runtime.graph.builder import builder_before
from normfold.runtime.graph.edits import alias, set_inputs, supersede
from normfold.runtime.graph.inference import infer
from normfold.runtime.graph.ops import LINEAR
from normfold.runtime.graph.quantised import BYTES, expanded, read_quantised
from normfold.runtime.graph.values import constant, is_constant, maker, op, operand


def fit_quantised(model: ir.Model, version: int) -> list[str]:
    """Leave a DequantizeLinear on a constant only where it can be saved as 8-bit weights."""
    for node in list(model.graph.all_nodes()):
        if op(node) == "DequantizeLinear":
            _dequantise_table(node)
    lost = 0
    for node in list(model.graph.all_nodes()):
        if op(node) != "DequantizeLinear" or not is_constant(node.inputs[0]):
            continue
        if version >= mil.IOS16 and _fit_codes(node):
            continue
        if (array := expanded(node)) is not None:
            lost += array.ndim > 1
            alias(node.outputs[0], builder_before(node).constant(array, str(node.outputs[0].name)))
    if not lost:
        return []
    why = (
        "Core ML has 8-bit weights only from iOS16 (--minimum-os)"
        if version < mil.IOS16
        else "they are in blocks, wider than 8 bits, or read by an op that needs plain numbers"
    )
    return [f"{lost} of the quantised weights are saved as floats: {why}."]


def _dequantise_table(node: ir.Node) -> None:
    """Quantisers look rows up and then dequantise them, but Core ML stores only a whole table."""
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
        infer(node)
    return weights.codes.itemsize == 1


def _needs_numbers(reader: ir.Node, slot: int) -> bool:
    lowering = LOWERINGS.get(op(reader) or "")
    is_bias = op(reader) in LINEAR and slot == 2
    return is_bias or (lowering is not None and slot in lowering.constant)
