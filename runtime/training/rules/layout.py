"""Gradients of the ops that move elements without changing them."""

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from normfold.runtime.graph.builder import Tensor
from normfold.runtime.graph.values import attribute, operands, pads_of_all_axes
from normfold.runtime.training.tape import Grads, Tape, no_rule, setting, shape

ROW_FACTORS = "normfold.row_factors"
"""In a Gather's `meta`: a vector that multiplies the gradient of each row of the table."""


def reshape(t: Tape, node: ir.Node, dy: ir.Value) -> Grads:
    return (t.reshape(dy, shape(node.inputs[0])),)


def transpose(t: Tape, node: ir.Node, dy: ir.Value) -> Grads:
    order = attribute(node, "perm", range(len(shape(node.inputs[0])))[::-1])
    return (t.transpose(dy, np.argsort(order)),)


def expand(t: Tape, node: ir.Node, dy: ir.Value) -> Grads:
    return (t.unbroadcast(dy, shape(node.outputs[0]), shape(node.inputs[0])),)


def tile(t: Tape, node: ir.Node, dy: ir.Value) -> Grads:
    sizes = shape(node.inputs[0])
    pairs = zip(shape(node.outputs[0]), sizes, strict=True)
    copies = t.reshape(dy, [n for tiled, size in pairs for n in (tiled // size, size)])
    return (t.reshape(t.sum(copies, range(0, 2 * len(sizes), 2)), sizes),)


def concat(t: Tape, node: ir.Node, dy: ir.Value) -> Grads:
    axis = attribute(node, "axis", 0)
    sizes = [shape(x)[axis] for x in node.inputs]
    pieces = zip(sizes, np.cumsum(sizes).tolist(), strict=True)
    return tuple(t.op("Slice", dy, [end - size], [end], [axis]) for size, end in pieces)


def split(t: Tape, node: ir.Node, dy: ir.Value) -> Grads:
    return (t.op("Concat", *map(t.gradient, node.outputs), axis=attribute(node, "axis", 0)),)


def depth_to_space(t: Tape, node: ir.Node, dy: ir.Value) -> Grads:
    n, c, h, w = shape(node.inputs[0])
    block = attribute(node, "blocksize", 1)
    blocks = t.reshape(dy, [n, c // block**2, h, block, w, block])
    order = (0, 1, 3, 5, 2, 4) if attribute(node, "mode", "DCR") == "CRD" else (0, 3, 5, 1, 2, 4)
    return (t.reshape(t.transpose(blocks, order), [n, c, h, w]),)


def space_to_depth(t: Tape, node: ir.Node, dy: ir.Value) -> Grads:
    block, mode = attribute(node, "blocksize", 1), attribute(node, "mode", "DCR")
    return (t.op("DepthToSpace", dy, blocksize=block, mode=mode),)


def slice_(t: Tape, node: ir.Node, dy: ir.Value) -> Grads:
    sizes, have = shape(node.inputs[0]), list(shape(node.outputs[0]))
    starts = setting(node, 1) or []
    axes, steps = setting(node, 3) or range(len(starts)), setting(node, 4) or [1] * len(starts)
    for axis, start, step in zip(axes, starts, steps, strict=True):
        size, kept = sizes[axis], have[axis]
        start = min(max(start + size if start < 0 else start, 0), size - (step < 0))
        if step != 1:
            picked = start + step * np.arange(kept, dtype=np.int64)
            dy = _spread(t, dy, have, picked, axis, size)
        elif kept != size:
            dy = t.op("Pad", dy, pads_of_all_axes(len(sizes), [axis], [start, size - start - kept]))
        have[axis] = size
    return (dy,)


def pad(t: Tape, node: ir.Node, dy: ir.Value) -> Grads:
    sizes, have = shape(node.inputs[0]), list(shape(node.outputs[0]))
    pads, axes = setting(node, 1) or [], setting(node, 3) or range(len(sizes))
    if (mode := attribute(node, "mode", "constant")) == "constant":
        return (t.op("Pad", dy, -pads_of_all_axes(len(sizes), axes, pads)),)
    if min(pads) < 0:
        raise no_rule(node, f"it crops in mode '{mode}'")
    for axis, before, after in zip(axes, pads, pads[len(axes) :], strict=False):
        if before or after:
            picked = np.pad(np.arange(sizes[axis], dtype=np.int64), (before, after), mode)
            dy = _spread(t, dy, have, picked, axis, sizes[axis])
            have[axis] = sizes[axis]
    return (dy,)


def _spread(
    t: Tape, dy: ir.Value, have: Sequence[int], picked: Tensor, axis: int, size: int
) -> ir.Value:
    """Add slice i of dy to slice picked[i] of zeros, whose `axis` has the given size.

    ScatterND would need fewer indices, but ONNX Runtime's threads race on repeated ones.
    """
    axis %= len(have)
    along = [-1 if other == axis else 1 for other in range(len(have))]
    indices = t.op("Expand", t.reshape(picked, along), have)
    zeros = t.zeros([*have[:axis], size, *have[axis + 1 :]])
    return t.op("ScatterElements", zeros, indices, dy, axis=axis, reduction="add")


def gather(t: Tape, node: ir.Node, dy: ir.Value) -> Grads:
    table, indices = operands(node)
    sizes = shape(table)
    axis = attribute(node, "axis", 0) % len(sizes)
    have = [math.prod(sizes[:axis]), math.prod(shape(indices)), math.prod(sizes[axis + 1 :])]
    dy = t.reshape(dy, have)
    if ROW_FACTORS in node.meta:
        dy = t.product(dy, t.reshape(t.op("Gather", node.meta[ROW_FACTORS], indices), [-1, 1]))
    return (t.reshape(_spread(t, dy, have, indices, 1, sizes[axis]), sizes),)


def gather_elements(t: Tape, node: ir.Node, dy: ir.Value) -> Grads:
    zeros, axis = t.zeros(shape(node.inputs[0])), attribute(node, "axis", 0)
    return (t.op("ScatterElements", zeros, node.inputs[1], dy, axis=axis, reduction="add"),)


def gather_nd(t: Tape, node: ir.Node, dy: ir.Value) -> Grads:
    """Gathering from a table of row numbers tells which row each result came from."""
    sizes, lookups = shape(node.inputs[0]), shape(node.inputs[1])
    batch_dims = attribute(node, "batch_dims", 0)
    indexed = sizes[: batch_dims + lookups[-1]]
    rows = np.arange(math.prod(indexed), dtype=np.int64).reshape(indexed)
    picked = t.op("GatherND", rows, node.inputs[1], batch_dims=batch_dims)
    have = [math.prod(lookups[:-1]), math.prod(sizes[len(indexed) :])]
    return (t.reshape(_spread(t, t.reshape(dy, have), have, picked, 0, rows.size), sizes),)


def scatter(t: Tape, node: ir.Node, dy: ir.Value) -> Grads:
    """ScatterElements and ScatterND. What an update overwrites gets no gradient."""
    if (reduction := attribute(node, "reduction", "none")) not in ("none", "add"):
        raise no_rule(node, f"only the reductions 'none' and 'add' have a rule, not '{reduction}'")
    _, indices, updates = node.inputs
    axis = {} if node.op_type == "ScatterND" else {"axis": attribute(node, "axis", 0)}
    d_updates = t.op(node.op_type.replace("Scatter", "Gather"), dy, indices, **axis)
    if reduction == "none":
        dy = t.op(node.op_type, dy, indices, t.zeros(shape(updates)), **axis)
    return dy, None, d_updates
