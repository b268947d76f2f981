"""Running float16 graphs in float32, with float16's rounding and range where that is wanted.

ONNX Runtime's own float16 path computes whole stretches in float32, which hides overflow. Here
every float16 result is rounded through a pair of Casts instead.
"""

from collections.abc import Iterator
from typing import cast

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass, ShapeInferencePass

from normfold.runtime.graph.builder import builder_after
from normfold.runtime.graph.dtypes import HALVES, retype, uses_half
from normfold.runtime.graph.edits import make_names_unique
from normfold.runtime.graph.ops import MOVES_DATA
from normfold.runtime.graph.values import op
from normfold.runtime.graph.walk import values_of

# These return some of the numbers that they are given, so there is nothing to round.
_EXACT = MOVES_DATA | set("Abs Constant GlobalMaxPool Max MaxPool Min Neg Relu Where".split())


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
        make_names_unique(model)


def _rounded_values(graph: ir.Graph) -> Iterator[tuple[ir.Value, ir.DataType]]:
    for node in graph:
        for value in node.outputs:
            if value.type is None and node.domain and node.inputs and node.inputs[0] is not None:
                value.type = node.inputs[0].type  # Inference knows nothing of a custom op.
            if not value.name or op(node) in _EXACT:
                continue
            if isinstance(value.type, ir.TensorType) and value.type.dtype in HALVES:
                yield value, value.type.dtype


def _round(value: ir.Value, kind: ir.DataType) -> None:
    """The rounded value takes the name, so that it is the one a caller fetches."""
    b, name = builder_after(value), value.name
    value.name = f"{name}#exact"
    half = b.op("Cast", None, name=f"{name}#half", to=kind)
    rounded = b.op("Cast", half, name=name, like=value, to=ir.DataType.FLOAT)
    value.replace_all_uses_with(rounded, replace_graph_outputs=True)
    cast(ir.Node, half.producer()).replace_input_with(0, value)
