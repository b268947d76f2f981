"""What a graph holds that Core ML cannot, as far as that shows without building the program."""

import numpy as np
import onnx
import onnx_ir as ir

from normfold.converter.targets.coreml.control_flow import CONTROL_FLOW
from normfold.converter.targets.coreml.lowerings import LOWERINGS, Lowering
from normfold.converter.targets.coreml.mil import MAX_RANK, Unsupported, held_as
from normfold.converter.targets.coreml.ranks import RULES
from normfold.converter.targets.refusals import refuse_nodes
from normfold.runtime.graph.ops import COMPARISONS
from normfold.runtime.graph.values import constant, is_constant

# These give the same result when a constant beyond 32 bits is clamped.
_TAKE_CLAMPED = COMPARISONS | {"Clip", "Max", "Min", "NonMaxSuppression", "Slice", "Loop"}


def check_support(graph: ir.Graph) -> None:
    """Refuse a graph with one message that lists every node that cannot be written."""
    pin = " Or freeze an input that is only a setting with --pin." * (len(graph.inputs) > 1)
    refuse_nodes("Core ML", graph.all_nodes(), _obstacle, pin)


def input_name(op: str, slot: int) -> str:
    """What ONNX's documentation calls an input of an op."""
    return str(onnx.defs.get_schema(op).inputs[slot].name)


def _obstacle(node: ir.Node) -> str | None:
    flow = CONTROL_FLOW.get(node.op_type)
    if node.domain or (lowering := Lowering(flow) if flow else LOWERINGS.get(node.op_type)) is None:
        if not node.domain and node.op_type == "Dropout":
            return "it is in training mode, or its mask is used"
        return "the op is not supported"
    for slot, value in enumerate(node.inputs):
        if slot in lowering.constant and value is not None and not is_constant(value):
            return f"its input {input_name(node.op_type, slot)} must be a constant"
    for value in (*node.inputs, *node.outputs):
        if value is None or value.type is None:
            continue
        if not isinstance(value.type, ir.TensorType):
            return "Core ML takes only tensors, not sequences or optionals"
        try:
            held_as(value.type.dtype.numpy())
        except Unsupported as error:
            return str(error)
        packable = node.op_type in RULES and not (value.is_graph_input() or value.is_graph_output())
        if (rank := len(value.shape or ())) > MAX_RANK and not packable:
            return f"it has a tensor of rank {rank}, and Core ML's limit is {MAX_RANK}"
        if node.op_type not in _TAKE_CLAMPED and _exceeds_int32(value):
            return "it has an integer beyond 32 bits"
    result = node.outputs[0].dtype
    exact = (ir.DataType.INT32, ir.DataType.INT64)
    if lowering.wraps and result is not None and result.is_integer() and result not in exact:
        return f"Core ML has no {result.numpy()} arithmetic"
    return None


def _exceeds_int32(value: ir.Value) -> bool:
    if value.dtype not in (ir.DataType.INT64, ir.DataType.UINT64, ir.DataType.UINT32):
        return False
    array, limits = constant(value), np.iinfo(np.int32)
    return array is not None and bool(((array < limits.min) | (array > limits.max)).any())
