"""What float16 can hold, and the margins that we keep."""

import onnx_ir as ir

from normfold.runtime.interface import Array

Peaks = dict[ir.Value, Array]
"""The largest magnitude in each channel, for the tensors where it is known."""

LARGEST = 65504.0
SMALLEST_NORMAL = 2.0**-14
SMALLEST = 2.0**-24

ACCUMULATING = ("Conv", "ConvTranspose", "Gemm", "MatMul", "Einsum")
ACCUMULATOR_LIMIT = 32768.0
"""Where the Neural Engine's convolutions and matrix products are reported to overflow."""

# A rescaling that adds no op is made early. One that does, or a float32 op, waits for real danger.
FREE_HEADROOM, COSTLY_HEADROOM = 4.0, 2.0
FREE_LOSS, COSTLY_LOSS = 2.0**-13, 2.0**-10
"""The share of a channel that may be lost below float16's smallest step."""


def ceiling(value: ir.Value) -> float:
    producer = value.producer()
    return ACCUMULATOR_LIMIT if producer and producer.op_type in ACCUMULATING else LARGEST
