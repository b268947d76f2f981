"""How much arithmetic a node does."""

import math
from collections.abc import Collection

import onnx_ir as ir

from normfold.runtime.graph.ops import CONVOLUTIONS, MOVES_DATA, RECURRENT, SIZE_READERS
from normfold.runtime.graph.values import op, operands, sizes

_FREE = MOVES_DATA | SIZE_READERS | {"Cast"}
_OPEN_SIZE = 64  # Stands for a size that is not fixed, other than the batch's.


def _shape(value: ir.Value | None) -> list[int]:
    known = enumerate(sizes(value) or ())
    return [size if size is not None else _OPEN_SIZE if axis else 1 for axis, size in known]


def operations(node: ir.Node) -> int:
    """The multiply-adds of a product, or else one for each number of the largest tensor."""
    kind = op(node)
    types = (value.dtype for value in (*operands(node), *node.outputs))
    if kind in _FREE or not any(dtype and dtype.is_floating_point() for dtype in types):
        return 0
    result = math.prod(_shape(node.outputs[0]))
    if kind in CONVOLUTIONS:
        places = result if kind == "Conv" else math.prod(_shape(node.inputs[0]))
        return places * math.prod(_shape(node.inputs[1])[1:])
    if kind in ("Gemm", "MatMul"):
        inner = 0 if node.attributes.get_int("transA", 0) else -1
        return result * (_shape(node.inputs[0]) or [1])[inner]
    if kind in RECURRENT:
        steps = math.prod(_shape(node.inputs[0])[:2])
        return steps * sum(math.prod(_shape(weights)) for weights in node.inputs[1:3])
    return max([result, *(math.prod(_shape(x)) for x in operands(node))])


def total_operations(graph: ir.Graph) -> int:
    return sum(map(operations, graph.all_nodes()))


def share_of(graph: ir.Graph, nodes: Collection[ir.Node]) -> float:
    return sum(map(operations, nodes)) / max(total_operations(graph), 1)
