"""Running float16 graphs in float32, with float16's rounding and range where that is wanted.

ONNX Runtime's own float16 path computes whole stretches in float32, which hides overflow. Here
every float16 result is rounded through a pair of Casts instead.
"""

from collections.abc import Iterator

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass, NameFixPass, ShapeInferencePass

from normfold.runtime.graph.dtypes import HALVES, retype, uses_half
from normfold.runtime.graph.walk import values_of

# These return some of the numbers that they are given, so there is nothing to round.
_EXACT = frozenset(
    "Abs Concat Constant DepthToSpace Expand Flatten Gather GlobalMaxPool Identity Max MaxPool Min "
    "Neg Pad Relu Reshape Slice SpaceToDepth Split Squeeze Tile Transpose Unsqueeze Where".split()
)


def widen(model: ir.Model, rounding: bool = False) -> None:
    """Turn float16 and bfloat16 into float32; with `rounding`, keep their effect on each result."""
    if not uses_half(model):
        return
    narrow: list[tuple[ir.Value, ir.DataType]] = []
    if rounding:
        InlinePass()(model)
        if any(v.dtype is None and v.name for g in model.graphs() for v in values_of(g)):
            ShapeInferencePass(check_type=False, strict_mode=False, data_prop=False)(model)
        for graph in model.graphs():
            narrow += _rounded_values(graph)
    retype(model, dict.fromkeys(HALVES, ir.DataType.FLOAT))
    for value, kind in narrow:
        _round(value, kind)
    if narrow:
        NameFixPass()(model)


def _rounded_values(graph: ir.Graph) -> Iterator[tuple[ir.Value, ir.DataType]]:
    for node in graph:
        for value in node.outputs:
            if value.type is None and node.domain and node.inputs and node.inputs[0] is not None:
                value.type = node.inputs[0].type  # Inference knows nothing of a custom op.
            if not value.name or node.op_type in _EXACT:
                continue
            if isinstance(value.type, ir.TensorType) and value.type.dtype in HALVES:
                yield value, value.type.dtype


def _round(value: ir.Value, kind: ir.DataType) -> None:
    """The rounded value takes the name, so that it is the one a caller fetches."""
    node, name = value.producer(), value.name
    assert node is not None and node.graph is not None
    down = ir.node("Cast", [None], {"to": int(kind)})
    up = ir.node("Cast", down.outputs, {"to": int(ir.DataType.FLOAT)})
    rounded = up.outputs[0]
    rounded.type, rounded.shape = value.type, value.shape
    value.name, down.outputs[0].name, rounded.name = f"{name}#exact", f"{name}#half", name
    value.replace_all_uses_with(rounded, replace_graph_outputs=True)
    down.replace_input_with(0, value)
    node.graph.insert_after(node, [down, up])
