"""Narrowing a model to float16."""

import onnx_ir as ir

from normfold.converter.half.casts import cast_to_half, drop_float_casts
from normfold.converter.half.estimate import Statistics
from normfold.converter.half.operands import (
    index_arithmetic,
    inner_nodes,
    is_float,
    touches_floats,
    why_not_half,
)
from normfold.converter.half.report import HalfReport
from normfold.runtime.emulation import retype
from normfold.runtime.graphs import label
from normfold.runtime.interface import Samples

_OTHER_FLOATS = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16, ir.DataType.DOUBLE)


def narrow(model: ir.Model, samples: Samples | None, statistics: Statistics) -> HalfReport:
    """Make a folded model compute in float16. Its inputs and outputs keep their types."""
    graph = model.graph
    types = [value.dtype for value in (*graph.inputs, *graph.outputs)]
    retype(model, dict.fromkeys(_OTHER_FLOATS, ir.DataType.FLOAT))
    drop_float_casts(model)
    interface = {
        value: dtype
        for value, dtype in zip((*graph.inputs, *graph.outputs), types, strict=True)
        if is_float(value) and dtype is not None
    }
    exact = index_arithmetic(graph)
    wide = [node for node in graph.all_nodes() if node not in exact and why_not_half(node)]
    wide += [inner for node in wide for inner in inner_nodes(node)]
    cast_to_half(model, exact.union(wide), interface)
    return HalfReport(float32_ops=[label(node) for node in wide if touches_floats(node)])
