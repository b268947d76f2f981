"""Fitting a graph's quantised tensors to what Core ML can keep, before anything is folded."""

import numpy as np
import onnx_ir as ir

from normfold.converter.targets.coreml import mil
from normfold.converter.targets.coreml.lowerings import LOWERINGS
from normfold.runtime.graph.builder import builder_before
from normfold.runtime.graph.edits import alias, set_inputs
from normfold.runtime.graph.inference import infer
from normfold.runtime.graph.ops import LINEAR
from normfold.runtime.graph.quantised import BYTES, dequantise_table, expanded, read_quantised
from normfold.runtime.graph.values import is_constant, op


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
