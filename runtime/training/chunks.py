"""Letting one run of a graph take several samples, where that provably changes nothing.

The executor can run any graph a sample at a time, but small layers then waste time on overheads
and large matrices on being read again. Stacking samples along the first axis of every tensor is
exact as long as no op works along that axis, which the table below decides op by op.
"""

import math
from collections.abc import Callable, Collection, Sequence

import onnx_ir as ir

from normfold.runtime.graph.ops import ELEMENTWISE, GLOBAL_POOLS, REDUCTIONS, RESHAPES, WINDOWS
from normfold.runtime.graph.values import add_constant, attribute, constant, operand, operands
from normfold.runtime.graph.walk import reads
from normfold.runtime.training.executor import MAX_WORKERS, cores
from normfold.runtime.training.tape import shape

CHUNK_BYTES = 4 << 20
"""A chunk's largest tensor stays below this, and in cache, unless the weights are larger still."""

_IMAGE_OPS = WINDOWS | GLOBAL_POOLS | {"BatchNormalization", "InstanceNormalization"}
_IMAGE_OPS |= {"DepthToSpace", "SpaceToDepth"}


def _numbers(node: ir.Node, slot: int) -> list[int]:
    array = constant(operand(node, slot))
    return [] if array is None else array.ravel().tolist()


def _first_axis(node: ir.Node, axes: Sequence[int]) -> bool:
    return any(axis in (0, -len(shape(node.inputs[0]))) for axis in axes)


def _off_axis(default: int) -> Callable[[ir.Node], bool]:
    return lambda node: not _first_axis(node, [attribute(node, "axis", default)])


_KEEPS_SAMPLES_APART: dict[str, Callable[[ir.Node], bool]] = {
    **dict.fromkeys(REDUCTIONS, lambda n: not _first_axis(n, _numbers(n, 1) or [0])),
    **dict.fromkeys(RESHAPES, lambda n: True),
    **dict.fromkeys(_IMAGE_OPS, lambda n: len(n.outputs) == 1),
    **dict.fromkeys(("LayerNormalization", "LogSoftmax", "Softmax"), _off_axis(-1)),
    **dict.fromkeys(("Gather", "Split"), _off_axis(0)),
    "Gemm": lambda n: (
        not attribute(n, "transA", 0)
        and all(math.prod(shape(c)[:-1]) == 1 for c in operands(n)[2:])
    ),
    "MatMul": lambda n: len(shape(n.inputs[0])) > 1 and len(shape(n.inputs[1])) <= 2,
    "Pad": lambda n: operand(n, 3) is None and not any(_numbers(n, 1)[:: len(shape(n.inputs[0]))]),
    "Resize": lambda n: (
        not n.attributes.keys() & {"axes", "keep_aspect_ratio_policy"}
        and attribute(n, "coordinate_transformation_mode", "") != "tf_crop_and_resize"
        and shape(n.inputs[0])[0] == shape(n.outputs[0])[0]
        and (_numbers(n, 2) or [1])[0] == 1
    ),
    "Slice": lambda n: not _first_axis(n, _numbers(n, 3) or [0]),
    "Transpose": lambda n: attribute(n, "perm", [-1])[0] == 0,
}
"""For a node whose first input alone holds samples."""


def _stackable(node: ir.Node, varying: Collection[ir.Value]) -> bool:
    values = (*operands(node), *node.outputs)
    if node.domain or any(v.shape is None or not v.shape.is_static() for v in values):
        return False
    if not (result := shape(node.outputs[0])):
        return False
    first, *others = operands(node)
    if node.op_type in ELEMENTWISE:
        return all(
            (len(shape(v)), shape(v)[0]) == (len(result), result[0])
            if v in varying
            else len(shape(v)) < len(result) or shape(v)[0] == 1
            for v in operands(node)
        )
    if node.op_type == "Concat":
        return all(v in varying for v in node.inputs) and _off_axis(0)(node)
    if node.op_type == "MatMul" and all(v in varying for v in node.inputs):  # Attention.
        return all(len(shape(v)) == len(result) > 2 and shape(v)[0] == result[0] for v in values)
    if first not in varying:  # An embedding.
        return node.op_type == "Gather" and not _off_axis(0)(node)
    if node.op_type not in _KEEPS_SAMPLES_APART or any(v in varying for v in others):
        return False
    configured = node.op_type in ("Pad", "Resize", "Slice")
    if configured and any(constant(v) is None for v in others):
        return False
    return _KEEPS_SAMPLES_APART[node.op_type](node)


def stack_runs(graph: ir.Graph, inputs: Sequence[ir.Value], runs: int) -> int:
    """Make the graph do the work of several of a batch's `runs` at once, and return how many."""
    varying, nodes = dict.fromkeys(inputs), []
    if not all(map(shape, inputs)):
        return 1
    for node in graph:
        if any(value in varying for value in reads(node)):
            if not _stackable(node, varying):
                return 1
            varying |= dict.fromkeys(node.outputs)
            nodes.append(node)

    def largest(values: Collection[ir.Value]) -> int:
        return 4 * max((math.prod(shape(value)) for value in values), default=1)

    weights = [v for v in (*graph.inputs, *graph.initializers.values()) if v not in varying]
    limit = min(
        max(CHUNK_BYTES, largest(weights)) // max(largest(varying), 1),
        runs // min(cores(), MAX_WORKERS),
    )
    factor = max(n for n in range(1, max(limit, 1) + 1) if runs % n == 0)
    if factor > 1:
        for value in varying:
            value.shape = ir.Shape([factor * shape(value)[0], *shape(value)[1:]])
        for node in nodes:
            _restate_sizes(graph, node)
    return factor


def _restate_sizes(graph: ir.Graph, node: ir.Node) -> None:
    if node.op_type in RESHAPES:
        node.op_type, slot = "Reshape", 1
        node.attributes.clear()
        node.resize_inputs(2)
    elif node.op_type == "Resize" and _numbers(node, 3):
        slot = 3
    else:
        return
    result = node.outputs[0]
    sizes = add_constant(graph, f"{result.name}.stacked", shape(result), ir.DataType.INT64)
    node.replace_input_with(slot, sizes)
