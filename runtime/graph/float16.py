"""What float16 can hold, and the margins that we keep."""

import math

import onnx_ir as ir

from normfold.runtime.base.types import Array
from normfold.runtime.graph.ops import LINEAR
from normfold.runtime.graph.values import op

Peaks = dict[ir.Value, Array]
"""The largest magnitude in each channel, for the tensors where it is known."""

LARGEST = 65504.0
SMALLEST_NORMAL = 2.0**-14
SMALLEST = 2.0**-24

ACCUMULATING = LINEAR | {"Einsum"}
ACCUMULATOR_LIMIT = 32768.0
"""Where the Neural Engine's convolutions and matrix products are reported to overflow."""

# A rescaling that adds no op is made early. One that does, or a float32 op, waits for real danger.
FREE_HEADROOM, COSTLY_HEADROOM = 4.0, 2.0
FREE_LOSS, COSTLY_LOSS = 2.0**-13, 2.0**-10
"""The share of a channel that may be lost below float16's smallest step."""


def ceiling(value: ir.Value) -> float:
    """How large a tensor may get while its producer is float16."""
    producer = value.producer()
    return ACCUMULATOR_LIMIT if op(producer) in ACCUMULATING else capacity(value)


def capacity(value: ir.Value) -> float:
    """How large a tensor may get while it is stored as float16.

    Squares and exponentials outgrow the data, so the same headroom on the data takes more here.
    """
    if op(value.producer()) == "Exp":
        return COSTLY_HEADROOM * math.pow(LARGEST, 1 / COSTLY_HEADROOM)
    return LARGEST / COSTLY_HEADROOM if holds_squares(value) else LARGEST


def holds_squares(value: ir.Value | None) -> bool:
    """Whether a tensor is a square, or a sum or mean of squares, perhaps plus an epsilon."""
    while value is not None and (node := value.producer()) is not None:
        if op(node) in ("Pow", "ReduceSumSquare"):
            return True
        if op(node) == "Mul":
            return node.inputs[0] is node.inputs[1]
        computed = [x for x in node.inputs if x is not None and not x.is_initializer()]
        if op(node) not in ("Add", "ReduceMean", "ReduceSum") or len(computed) != 1:
            break
        value = computed[0]
    return False
