"""Constants that float16 cannot hold: bounds and epsilons are fitted to it, others are faults."""

import numpy as np
import onnx_ir as ir

from normfold.converter.passes.half.constants import float_constants, replace_constant
from normfold.converter.passes.half.report import Repair
from normfold.runtime.graph.float16 import LARGEST, SMALLEST, SMALLEST_NORMAL
from normfold.runtime.graph.norms import in_training_mode, read_epsilon
from normfold.runtime.graph.ops import COMPARISONS, QUANTISERS, SAMPLE_NORMS
from normfold.runtime.graph.source_names import source_name

# An operand of these that is beyond float16's range is beyond the other operand too.
_BOUNDS = ("Clip", "Min", "Max")

GUARDS = ("Add", "Clip", "Max")
"""Ops that put an epsilon under a division or a logarithm."""

_EPSILON_ERROR = 0.02  # Enough for the usual 1e-6; it moves a flat input's norm by half as much.


def holds_epsilon(epsilon: float) -> bool:
    """Whether rounding to float16 leaves an epsilon nearly as it is."""
    return abs(float(np.float16(min(epsilon, 1.0))) - min(epsilon, 1.0)) <= _EPSILON_ERROR * epsilon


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
        Repair(
            source_name(node),
            "epsilon",
            f"{old:.3g} would round to zero; now {SMALLEST:.3g}",
            "none",
        )
        for old in raised
    ]
