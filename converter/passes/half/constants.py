"""Constants that float16 cannot hold: bounds and epsilons."""

import numpy as np
import onnx_ir as ir

from normfold.converter.passes.half.operands import half_inputs, is_float
from normfold.converter.passes.half.report import Repair
from normfold.runtime.base.types import Array
from normfold.runtime.graph.edits import discard
from normfold.runtime.graph.float16 import LARGEST, SMALLEST, SMALLEST_NORMAL
from normfold.runtime.graph.linear import read_linear
from normfold.runtime.graph.norms import in_training_mode, read_epsilon
from normfold.runtime.graph.ops import COMPARISONS, QUANTISERS, SAMPLE_NORMS
from normfold.runtime.graph.values import add_constant, constant, label, op, operand

# An operand of these that is beyond float16's range is beyond the other operand too.
_BOUNDS = ("Clip", "Min", "Max")

GUARDS = ("Add", "Clip", "Max")
"""Ops that put an epsilon under a division or a logarithm."""


def set_input(node: ir.Node, slot: int, value: ir.Value) -> None:
    old = node.inputs[slot]
    node.replace_input_with(slot, value)
    discard([old])


def replace_constant(node: ir.Node, slot: int, array: Array) -> None:
    """Give a node new float32 numbers for an operand, which others may share."""
    old = node.inputs[slot]
    assert old is not None and node.graph is not None
    set_input(node, slot, add_constant(node.graph, f"{old.name}.safe", array, old.dtype))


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


def float_constants(node: ir.Node) -> list[tuple[int, Array]]:
    arrays = ((slot, constant(node.inputs[slot])) for slot in half_inputs(node))
    return [(slot, array) for slot, array in arrays if array is not None and array.size]


def constant_fault(node: ir.Node) -> str | None:
    """Why a node's own numbers keep it from float16."""
    for name, attribute in node.attributes.items():
        if (
            attribute.type == ir.AttributeType.FLOAT
            and LARGEST < abs(attribute.as_float()) < np.inf
        ):
            return f"its {name} of {attribute.as_float():.3g} is beyond float16"
    if node.op_type in (*_BOUNDS, *COMPARISONS):
        return None
    for slot, array in float_constants(node):
        if node.op_type in QUANTISERS and slot == 1 and np.abs(array).min() < SMALLEST_NORMAL:
            return f"a quantisation step of {np.abs(array).min():.3g} is too small for float16"
        largest = max(array.max(), -array.min())
        if not np.isfinite(largest):  # Float16 holds infinities as they are.
            largest = np.abs(array[np.isfinite(array)]).max(initial=0)
        if largest > LARGEST:
            return f"a constant of {largest:.3g} is beyond float16"
    return None


def fit_constants(node: ir.Node) -> list[Repair]:
    """Keep a float16 node's bounds finite, and the epsilons that guard a division above zero."""
    raised = []
    if node.op_type in SAMPLE_NORMS or in_training_mode(node):
        epsilon = read_epsilon(node)
        if 0 < epsilon < SMALLEST:
            node.attributes["epsilon"] = ir.AttrFloat32("epsilon", SMALLEST)
            raised.append(epsilon)
    if node.op_type in (*_BOUNDS, *GUARDS):
        for slot, array in float_constants(node):
            if node.op_type in _BOUNDS and np.abs(array).max() > LARGEST:
                replace_constant(node, slot, np.clip(array, -LARGEST, LARGEST))
            elif node.op_type in GUARDS and array.size == 1 and 0 < array.item() < SMALLEST:
                replace_constant(node, slot, np.full_like(array, SMALLEST))
                raised.append(array.item())
    return [
        Repair(label(node), "epsilon", f"{old:.3g} would round to zero; now {SMALLEST:.3g}", "none")
        for old in raised
    ]
