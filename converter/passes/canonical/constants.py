"""Computing the nodes whose results never change, and arithmetic on sizes that are known."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.base.types import Array
from normfold.runtime.engines.ort import open_session
from normfold.runtime.graph.inference import KnownSizes, partly_known, quotient
from normfold.runtime.graph.ops import RANDOM, RESHAPES, SIZE_READERS
from normfold.runtime.graph.values import IR_VERSION, constant, fixed_shape, op, operand, use_count
from normfold.runtime.graph.walk import subgraphs

NEVER = RANDOM | {"Dropout", "DequantizeLinear"}  # Quantised weights stay quantised.


def _result_shape(node: ir.Node) -> tuple[int, ...]:
    assert node.outputs[0].shape is not None
    return node.outputs[0].shape.numpy()


def _reshape(node: ir.Node, x: Array, *_: Array) -> Array:
    return x.reshape(_result_shape(node))


def _slice(node: ir.Node, x: Array, starts: Array, ends: Array, *rest: Array | None) -> Array:
    axes, steps = (*rest, None, None)[:2]
    index = [slice(None)] * x.ndim
    for k, axis in enumerate(range(len(starts)) if axes is None else axes):
        start = max(int(starts[k]), -x.shape[axis])  # Python would take nothing, going backward.
        index[axis] = slice(start, int(ends[k]), 1 if steps is None else int(steps[k]))
    return x[tuple(index)]


def _cast(node: ir.Node, x: Array) -> Array:
    assert node.outputs[0].dtype is not None
    return x.astype(node.outputs[0].dtype.numpy())


def _divide(node: ir.Node, a: Array, b: Array) -> Any:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


MOVES: dict[str, Callable[..., Any]] = {
    # These only move elements, so they also serve for sizes that are partly known.
    **dict.fromkeys(RESHAPES, _reshape),
    "Concat": lambda node, *parts: np.concatenate(parts, node.attributes.get_int("axis")),
    "Gather": lambda node, x, index: np.take(x, index, node.attributes.get_int("axis", 0)),
    "Slice": _slice,
}

IN_NUMPY: dict[str, Callable[..., Any]] = {
    # Exporters write these by the hundred. Rarer ones cost an ONNX Runtime session each.
    **MOVES,
    "Add": lambda node, a, b: a + b,
    "Cast": _cast,
    "Div": _divide,
    "Equal": lambda node, a, b: a == b,
    "Expand": lambda node, x, shape: np.broadcast_to(x, _result_shape(node)),
    "Mul": lambda node, a, b: a * b,
    "Neg": lambda node, x: -x,
    "Reciprocal": lambda node, x: 1 / x,
    "Sqrt": lambda node, x: np.sqrt(x),
    "Sub": lambda node, a, b: a - b,
    "Transpose": lambda node, x: x.transpose(node.attributes.get_ints("perm")),
    "Where": lambda node, condition, a, b: np.where(condition, a, b),
}


def evaluate(node: ir.Node, opset: int, sizes: KnownSizes, growth: int) -> list[Array] | None:
    """The node's results, if they are constant and add at most `growth` bytes to the model.

    What is known of a result that is a list of sizes goes into `sizes`.
    """
    if op(node) is None or node.op_type in NEVER or subgraphs(node):
        return None
    if not all(isinstance(value.type, ir.TensorType) for value in node.outputs):
        return None
    if any(v is not None and (v.const_value is None or v.is_graph_input()) for v in node.inputs):
        known = _known_sizes(node, sizes)
        if known is None:
            return None
        if all(isinstance(size, int) for size in known.flat):
            return [_cast(node, known)]
        sizes[node.outputs[0]] = known
        return None
    if _added_bytes(node) > growth:
        return None
    arrays = [constant(value) for value in node.inputs]
    dtypes = [v.dtype.numpy() for v in (*node.inputs, *node.outputs) if v and v.dtype is not None]
    if node.op_type in IN_NUMPY and fixed_shape(node.outputs[0]) is not None:
        moves = node.op_type in MOVES or node.op_type == "Transpose"
        if all(_is_plain(dtype) or (moves and dtype.kind not in "OS") for dtype in dtypes):
            try:
                with np.errstate(all="ignore"):
                    result = IN_NUMPY[node.op_type](node, *arrays)
            except (IndexError, ValueError):
                return None  # It fails at run time too, perhaps in a branch that never runs.
            return [np.asarray(result, dtypes[-1])]
    return _run(node, opset) if all(map(_is_plain, dtypes)) else None


def _is_plain(dtype: np.dtype[Any]) -> bool:
    """Not a string, nor one of the small types whose casts saturate."""
    return (dtype.isbuiltin == 1 and dtype.kind in "biuf") or dtype.name == "bfloat16"


def _added_bytes(node: ir.Node) -> float:
    """Each reader of a constant is credited with its share of it."""
    added = 0.0
    for value in node.outputs:
        if (shape := fixed_shape(value)) is not None and value.dtype is not None:
            added += math.prod(shape) * value.dtype.numpy().itemsize
    x = operand(node, 0)
    if node.op_type == "Cast" and x and x.dtype and x.dtype.is_floating_point():
        return 0  # Weights stored in a narrower type must still be there to fold into.
    for read in node.inputs:
        if added > 0 and read is not None and read.const_value is not None:
            added -= read.const_value.nbytes / use_count(read)
    return added


def _run(node: ir.Node, opset: int) -> list[Array] | None:
    feeds = {
        f"x{i}": array for i, v in enumerate(node.inputs) if (array := constant(v)) is not None
    }
    inputs = [v and ir.val(f"x{i}", v.dtype, v.shape) for i, v in enumerate(node.inputs)]
    outputs = [ir.val(f"y{i}", value.dtype) for i, value in enumerate(node.outputs)]
    alone = ir.node(node.op_type, inputs, node.attributes, outputs=outputs)
    given = [value for value in inputs if value is not None]
    graph = ir.Graph(given, outputs, nodes=[alone], opset_imports={"": opset}, name="constant")
    if any(value.dtype == ir.DataType.BFLOAT16 for value in (*given, *outputs)):
        return None
    try:
        session = open_session(ir.Model(graph, ir_version=IR_VERSION), optimise=False, threads=1)
    except NormfoldError:
        return None
    try:
        return list(session.run(None, feeds))
    except Exception:  # As in NumPy. Its exceptions have no base class of their own.
        return None


def _known_sizes(node: ir.Node, sizes: KnownSizes) -> Array | None:
    x, y = operand(node, 0), node.outputs[0]
    if x is None or y.dtype not in (ir.DataType.INT64, ir.DataType.INT32):
        return None
    if node.op_type in SIZE_READERS and x.shape is not None:
        if node.op_type == "Size":
            return np.array(quotient(x.shape.dims, []), object)
        start, end = node.attributes.get_int("start", 0), node.attributes.get_int("end")
        return np.array(x.shape[start:end], object)
    if not any(value in sizes for value in node.inputs):
        return None
    if node.op_type == "Cast":
        return sizes[x]
    if node.op_type not in MOVES or fixed_shape(y) is None:
        return None
    if node.op_type == "Concat":
        arguments = [partly_known(value, sizes) for value in node.inputs]
    else:
        arguments = [sizes.get(x), *map(constant, node.inputs[1:])]
    if any(array is None and v for array, v in zip(arguments, node.inputs, strict=True)):
        return None
    try:
        return np.array(MOVES[node.op_type](node, *arguments), object)
    except (IndexError, ValueError):
        return None
