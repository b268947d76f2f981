"""ONNX Runtime's two attention ops, as softmax(q kᵀ scale + bias + mask) v in standard ops."""

from itertools import pairwise

import numpy as np
import onnx_ir as ir

from normfold.runtime.graph.builder import Builder
from normfold.runtime.graph.quantised import read_quantised
from normfold.runtime.graph.respelling import Slots, dequantised, plus
from normfold.runtime.graph.values import extent, is_read, rank

_MASKED = -10000.0  # What both ops add to a hidden score, unless told otherwise.


def attention(b: Builder, node: ir.Node, x: Slots) -> Slots | None:
    """One matrix makes the queries, keys and values. The cache stacks keys on values."""
    tokens, weights, bias, mask, past, extra, shared_length = x[:7]
    width = extent(weights, 1)
    if node.attributes.get_int("do_rotary", 0) or shared_length is not None or width is None:
        return None
    if not _is_known_mask(mask):
        return None
    widths = node.attributes.get_ints("qkv_hidden_sizes") or [width // 3] * 3
    ends = np.cumsum([0, *widths]).tolist()
    parts = []
    for start, end in pairwise(ends):
        y = b.op("MatMul", tokens, _columns(b, weights, start, end))
        parts.append(_heads(b, node, plus(b, y, bias and _columns(b, bias, start, end))))
    q, k, v = parts
    if past is not None:
        cached = [b.op("Gather", past, np.array(index)) for index in (0, 1)]
        k, v = b.op("Concat", cached[0], k, axis=2), b.op("Concat", cached[1], v, axis=2)
    y = _attend(b, node, (q, k, v), widths[0], mask, extra, tokens)
    if not any(map(is_read, node.outputs[1:])):
        return [y]
    return y, b.op("Concat", b.op("Unsqueeze", k, [0]), b.op("Unsqueeze", v, [0]), axis=0)


def multi_head_attention(b: Builder, node: ir.Node, x: Slots) -> Slots | None:
    """Keys and values of rank 4 already have their heads, and their bias."""
    query, key, _, bias, mask, extra, past_key, past_value = x[:8]
    width = extent(query, 2)
    if rank(query) != 3 or rank(key) not in (3, 4) or any(x[8:]) or not _is_known_mask(mask):
        return None
    if any(map(is_read, node.outputs[3:])) or (width is None and bias is not None):
        return None
    parts = []
    for index, part in enumerate(x[:3]):
        assert part is not None
        if rank(part) == 3:
            start = index * (width or 0)
            end = start + (width or 0) if index < 2 else np.iinfo(np.int32).max
            part = _heads(b, node, plus(b, part, bias and _columns(b, bias, start, end)))
        parts.append(part)
    q, k, v = parts
    if past_key is not None:
        k, v = b.op("Concat", past_key, k, axis=2), b.op("Concat", past_value, v, axis=2)
    y = _attend(b, node, (q, k, v), width, mask, extra, query)
    return y, b.op("Identity", k), b.op("Identity", v)


def _columns(b: Builder, matrix: ir.Value | None, start: int, end: int) -> ir.Value:
    """A run of the last axis. Quantised weights stay so."""
    weights = read_quantised(matrix)
    if weights is None:
        return b.op("Slice", matrix, [start], [end], [-1])
    grid = [weights.scale, weights.zero]
    if weights.axis == weights.codes.ndim - 1:
        grid = [array[start:end] for array in grid]
    arrays = (weights.codes[..., start:end], *grid)
    return dequantised(b, [b.constant(array) for array in arrays], weights.axis or 0)


def _heads(b: Builder, node: ir.Node, x: ir.Value) -> ir.Value:
    split = b.op("Reshape", x, [0, 0, node.attributes["num_heads"].as_int(), -1])
    return b.op("Transpose", split, perm=[0, 2, 1, 3])


def _attend(
    b: Builder,
    node: ir.Node,
    qkv: Slots,
    width: int | None,
    mask: ir.Value | None,
    extra: ir.Value | None,
    like: ir.Value | None,
) -> ir.Value:
    """`width` is that of all the queries' heads together, and `like` lends its type to numbers."""
    q, k, v = qkv

    def number(value: float | ir.Value) -> ir.Value:
        given = value if isinstance(value, ir.Value) else np.array(value, np.float32)
        return b.op("CastLike", given, like)

    if scale := node.attributes.get_float("scale"):
        q = b.op("Mul", q, number(scale))
    elif width is not None:
        q = b.op("Mul", q, number((width / node.attributes["num_heads"].as_int()) ** -0.5))
    else:
        q = b.op("Div", q, b.op("Sqrt", number(b.op("Shape", q, start=3))))
    scores = plus(b, b.op("MatMul", q, b.op("Transpose", k, perm=[0, 1, 3, 2])), extra)
    count, queries = (b.op("Gather", b.op("Shape", x), np.array(2)) for x in (k, q))
    keys = b.op("Range", np.array(0), count, np.array(1))
    if mask is not None:
        hidden = node.attributes.get_float("mask_filter_value", _MASKED)
        added = b.op("Where", _visible(b, mask, keys, q), number(0), number(hidden))
        scores = b.op("Add", scores, added)
    if node.attributes.get_int("unidirectional", 0):
        own = b.op("Range", b.op("Sub", count, queries), count, np.array(1))
        earlier = b.op("LessOrEqual", keys, b.op("Unsqueeze", own, [1]))
        scores = b.op("Where", earlier, scores, number(-np.inf))
    y = b.op("MatMul", b.op("Softmax", scores, axis=3), v)
    return b.op("Reshape", b.op("Transpose", y, perm=[0, 2, 1, 3]), [0, 0, -1])


def _is_known_mask(mask: ir.Value | None) -> bool:
    return mask is None or rank(mask) in (1, 2, 3)


def _visible(b: Builder, mask: ir.Value, keys: ir.Value, q: ir.Value | None) -> ir.Value:
    """A mask of rank 1 lists where each sample's keys end and then, perhaps, where they start."""
    if rank(mask) != 1:
        shown = b.op("Greater", mask, np.array(0, np.int32))
        return b.op("Unsqueeze", shown, [1, 2] if rank(mask) == 2 else [1])
    batch = b.op("Shape", q, end=1)
    bounds = b.op("Cast", mask, to=ir.DataType.INT64)
    if extent(mask, 0) == 1:  # Too short to list starts.
        return b.op("Less", keys, b.op("Reshape", bounds, [1, 1, 1, 1]))
    filled = b.op("Concat", bounds, b.op("Mul", bounds, np.array(0)), axis=0)
    end, start = (
        b.op("Unsqueeze", b.op("Slice", filled, first, b.op("Add", batch, first)), [1, 2, 3])
        for first in ([0], batch)
    )
    return b.op("And", b.op("Less", keys, end), b.op("GreaterOrEqual", keys, start))
