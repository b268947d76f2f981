"""Letting one run of a graph take several samples, where that provably changes nothing.

The executor can run any graph a sample at a time, but small layers then waste time on overheads
and large matrices on being read again. Stacking samples along the first axis of every tensor is
exact as long as no op works along that axis.
"""

import math
from collections.abc import Collection, Sequence

import onnx_ir as ir

from normfold.runtime.base.cores import cores
from normfold.runtime.graph.channels import follow_axis
from normfold.runtime.graph.ops import ELEMENTWISE, RESHAPES
from normfold.runtime.graph.values import add_constant, attribute, fixed_shape, operand, operands
from normfold.runtime.graph.walk import reads
from normfold.runtime.training.convolution.kernels import panel_width
from normfold.runtime.training.tape import shape
from normfold.runtime.training.workers import MAX_WORKERS

CHUNK_BYTES = 4 << 20
"""A chunk's largest tensor stays below this, and in cache, unless the weights are larger still."""


def _keeps_samples_apart(node: ir.Node) -> bool:
    """Whether no result mixes samples, given that only the first input holds any."""
    x, *others = map(shape, operands(node))
    if node.op_type in RESHAPES:
        return True
    if node.op_type == "Gemm":
        return not attribute(node, "transA", 0) and all(math.prod(c[:-1]) == 1 for c in others[1:])
    if node.op_type == "MatMul":
        return len(x) > 1 and len(others[0]) <= 2
    if node.op_type in ("BatchNormalization", "MaxPool") and len(node.outputs) > 1:
        return False  # Statistics and indices span the batch.
    if node.op_type == "Resize" and node.attributes.keys() & {"axes", "keep_aspect_ratio_policy"}:
        return False  # Its sizes could not be restated.
    return bool(x) and follow_axis(node, -len(x)) == -len(shape(node.outputs[0]))


def _stackable(node: ir.Node, varying: Collection[ir.Value]) -> bool:
    values = (*operands(node), *node.outputs)
    if node.domain or None in map(fixed_shape, values):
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
        return all(v in varying for v in node.inputs) and _keeps_samples_apart(node)
    if node.op_type == "MatMul" and all(v in varying for v in node.inputs):  # Attention.
        return all(len(shape(v)) == len(result) > 2 and shape(v)[0] == result[0] for v in values)
    if first not in varying:  # An embedding.
        return node.op_type == "Gather" and attribute(node, "axis", 0) in (0, -len(shape(first)))
    return not any(v in varying for v in others) and _keeps_samples_apart(node)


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
    if panel_width():  # Large convolutions then see the whole batch anyway.
        weights = [v for v in weights if any(node.op_type != "Conv" for node in v.consumers())]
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
    elif node.op_type == "Resize" and operand(node, 3) is not None:
        slot = 3
    else:
        return
    result = node.outputs[0]
    sizes = add_constant(graph, f"{result.name}.stacked", shape(result), ir.DataType.INT64)
    node.replace_input_with(slot, sizes)
