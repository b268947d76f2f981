"""Reductions, global pools and rankings."""

import math

import numpy as np
import onnx_ir as ir

from normfold.converter.targets.coreml import mil
from normfold.converter.targets.coreml.mil import Var, integers, mb
from normfold.converter.targets.coreml.ops.elementwise import Lower
from normfold.converter.targets.coreml.sizes import known, size, unsqueeze, vector

_MAX_HALF_SUM = 2**15  # Where the Neural Engine's sums overflow.


def reduction(op: str | Lower) -> Lower:
    """`op` is the name of a MIL op, or a function that takes the same arguments."""

    def lower(node: ir.Node, x: Var, axes: Var = None) -> Var:
        chosen = [] if axes is None else integers(axes)
        keep, numbers = bool(node.attributes.get_int("keepdims", 1)), mil.numeric(x)
        if x.rank == 0 or (not chosen and node.attributes.get_int("noop_with_empty_axes", 0)):
            # Each element is reduced alone, which still squares it or takes its log.
            numbers, chosen, keep = unsqueeze(numbers, [0]), [0], False
        chosen = sorted({axis % numbers.rank for axis in chosen or range(x.rank)})
        reduce = getattr(mb, op) if isinstance(op, str) else op
        return mil.cast(reduce(x=numbers, axes=chosen, keep_dims=keep), mil.dtype(x))

    return lower


def log_sum_exp(x: Var, axes: list[int], keep_dims: bool) -> Var:
    """m + log Σ exp(x − m), with m the maximum. The Neural Engine's own op does not subtract it."""
    terms = math.prod(known(x)[axis] or math.inf for axis in axes)
    if not mil.is_float(x) or terms >= _MAX_HALF_SUM:
        x = mil.cast(x, np.float32)
    limit = float(np.finfo(mil.dtype(x)).max)  # An infinite m would give inf − inf.
    peak = mb.clip(x=mb.reduce_max(x=x, axes=axes, keep_dims=True), alpha=-limit, beta=limit)
    total = mb.reduce_sum(x=mb.exp(x=mb.sub(x=x, y=peak)), axes=axes, keep_dims=True)
    y = mb.add(x=mb.log(x=total, epsilon=0.0), y=peak)
    return y if keep_dims else mb.squeeze(x=y, axes=axes)


def global_pool(op: str) -> Lower:
    return lambda node, x: getattr(mb, op)(x=x, axes=list(range(2, x.rank)), keep_dims=True)


def global_lp_pool(node: ir.Node, x: Var) -> Var:
    p = float(node.attributes.get_int("p", 2))
    return mb.pow(x=global_pool("reduce_sum")(node, mb.pow(x=mb.abs(x=x), y=p)), y=1 / p)


def position(op: str) -> Lower:
    def lower(node: ir.Node, x: Var) -> Var:
        axis = node.attributes.get_int("axis", 0) % x.rank
        keep = bool(node.attributes.get_int("keepdims", 1))
        if not node.attributes.get_int("select_last_index", 0):
            return getattr(mb, op)(x=x, axis=axis, keep_dims=keep)
        from_end = getattr(mb, op)(x=mb.reverse(x=x, axes=[axis]), axis=axis, keep_dims=keep)
        last = mb.sub(x=mb.squeeze(x=vector([size(x, axis)]), axes=[0]), y=1)
        return mb.sub(x=last, y=from_end)

    return lower


def hardmax(node: ir.Node, x: Var) -> Var:
    axis = node.attributes.get_int("axis", -1) % x.rank
    best = mb.equal(x=x, y=mb.reduce_max(x=x, axes=[axis], keep_dims=True))
    first = mb.equal(x=mb.cumsum(x=mil.cast(best, np.int32), axis=axis), y=1)
    return mil.cast(mb.logical_and(x=best, y=first), mil.dtype(x))


def top_k(node: ir.Node, x: Var, k: Var) -> list[Var]:
    axis = node.attributes.get_int("axis", -1) % x.rank
    ascending = not node.attributes.get_int("largest", 1)
    return list(mb.topk(x=x, k=integers(k)[0], axis=axis, ascending=ascending))


def cumsum(node: ir.Node, x: Var, axis: Var) -> Var:
    flags = {key: bool(node.attributes.get_int(key, 0)) for key in ("exclusive", "reverse")}
    return mb.cumsum(x=x, axis=integers(axis)[0] % x.rank, **flags)
