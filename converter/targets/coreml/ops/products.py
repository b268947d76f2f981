"""Matrix products, and what is built from them."""

import functools
import math

import numpy as np
import onnx_ir as ir

from normfold.converter.targets.coreml import mil, sizes, stored
from normfold.converter.targets.coreml.mil import Unsupported, Var, mb
from normfold.converter.targets.coreml.sizes import fixed_size, known, reshape, sliced
from normfold.runtime.graph.einsum import read_terms

_MAX_TERMS = 2**24  # Of an integer product that are held at once: 64 MB.


def _product(a: Var, b: Var, flip_a: bool = False, flip_b: bool = False) -> Var:
    if mil.is_float(a):
        return mb.matmul(x=a, y=b, transpose_x=flip_a, transpose_y=flip_b)
    a, b = (sizes.swap(x, -2, -1) if flip else x for x, flip in ((a, flip_a), (b, flip_b)))
    return _integer_product(a, b)


def _integer_product(a: Var, b: Var) -> Var:
    """Σₖ a[i, k] b[k, j], a run of k at a time.

    Core ML may not load a product of integer matrices, and float32 is exact only up to 2²⁴.
    """
    if max(a.rank, b.rank) == mil.MAX_RANK:  # There is no room for another axis.
        steps = [slice(k, k + 1) for k in range(fixed_size(a, -1))]
        parts = [mb.mul(x=sliced(a, {a.rank - 1: k}), y=sliced(b, {b.rank - 2: k})) for k in steps]
    else:
        a, b = sizes.unsqueeze(a, [-1]), sizes.unsqueeze(b, [-3])
        outer = math.prod(np.broadcast_shapes(*([n or 1 for n in known(x)] for x in (a, b))))
        steps = [slice(None)]
        if (inner := known(a)[-2]) is not None and outer > _MAX_TERMS:
            run = max(1, inner * _MAX_TERMS // outer)
            steps = [slice(k, min(k + run, inner)) for k in range(0, inner, run)]
        terms = (mb.mul(x=sliced(a, {a.rank - 2: k}), y=sliced(b, {b.rank - 2: k})) for k in steps)
        parts = [mb.reduce_sum(x=x, axes=[x.rank - 2], keep_dims=False) for x in terms]
    return functools.reduce(lambda x, y: mb.add(x=x, y=y), parts)


def gemm(node: ir.Node, a: Var, b: Var, c: Var = None) -> Var:
    alpha, beta = (node.attributes.get_float(key, 1.0) for key in ("alpha", "beta"))
    flip_a, flip_b = (bool(node.attributes.get_int(key, 0)) for key in ("transA", "transB"))
    if c is not None and beta != 1:
        c = mb.mul(x=c, y=beta) if beta else None
    if not stored.is_stored(b) or alpha != 1 or not mil.is_float(a):
        y = _product(a, b, flip_a, flip_b)
        y = y if alpha == 1 else mb.mul(x=y, y=alpha)
    else:
        weight, bias = b if flip_b else sizes.swap(b, 0, 1), None
        if c is not None and c.val is not None and known(c)[:-1] in ([], [1]):
            bias, c = np.broadcast_to(np.ravel(c.val), weight.shape[:1]), None
        y = mb.linear(x=sizes.swap(a, 0, 1) if flip_a else a, weight=weight, bias=bias)
    return y if c is None else mb.add(x=y, y=c)


def matmul(node: ir.Node, a: Var, b: Var) -> Var:
    if stored.is_stored(b) and b.rank == 2 and 2 <= a.rank <= 3 and mil.is_float(a):
        return mb.linear(x=a, weight=sizes.swap(b, 0, 1))
    left = sizes.unsqueeze(a, [0]) if a.rank == 1 else a
    y = _product(left, sizes.unsqueeze(b, [1]) if b.rank == 1 else b)
    added = [axis for axis, x in ((y.rank - 2, a), (y.rank - 1, b)) if x.rank == 1]
    return mb.squeeze(x=y, axes=added) if added else y


def einsum(node: ir.Node, *xs: Var) -> Var:
    """Each pair of operands, from the left, is one batched matrix product."""
    terms, result = read_terms(node, [x.rank for x in xs])
    if any(len(set(term)) < len(term) for term in terms):
        raise Unsupported("it takes a diagonal")
    y, held = _summed(xs[0], terms[0], "".join(terms[1:]) + result)
    for index in range(1, len(xs)):
        needed = "".join(terms[index + 1 :]) + result
        y, held = _contracted(y, held, *_summed(xs[index], terms[index], held + needed), needed)
    return sizes.transpose(y, [held.index(label) for label in result])


def _summed(x: Var, labels: str, needed: str) -> tuple[Var, str]:
    if axes := [axis for axis, label in enumerate(labels) if label not in needed]:
        x = mb.reduce_sum(x=x, axes=axes, keep_dims=False)
    return x, "".join(label for label in labels if label in needed)


def _contracted(a: Var, left: str, b: Var, right: str, needed: str) -> tuple[Var, str]:
    shared = [label for label in left if label in right]
    for label in shared:  # An axis of 1 broadcasts, which is the same as not having it.
        ours, theirs = known(a)[left.index(label)], known(b)[right.index(label)]
        if ours == 1 != theirs:
            a, left = _summed(a, left, left.replace(label, ""))
            return _contracted(a, left, *_summed(b, right, left + needed), needed)
        if theirs == 1 != ours:
            return _contracted(b, right, a, left, needed)
    batch = [label for label in shared if label in needed]
    inner = [label for label in shared if label not in needed]
    rows = [label for label in left if label not in shared]
    columns = [label for label in right if label not in shared]
    size = dict(zip(left + right, sizes.sizes(a) + sizes.sizes(b), strict=True))

    def stacked(x: Var, labels: str, *groups: list[str]) -> Var:
        x = sizes.transpose(x, [labels.index(label) for group in groups for label in group])
        return reshape(x, [sizes.product(size[label] for label in group) for group in groups])

    y = _product(stacked(a, left, batch, rows, inner), stacked(b, right, batch, inner, columns))
    held = "".join(batch + rows + columns)
    return reshape(y, [size[label] for label in held]), held


def attention(node: ir.Node, q: Var, k: Var, v: Var, mask: Var = None, *cache: Var) -> Var:
    """softmax(q kᵀ scale + mask) v, in the ops that the Neural Engine runs on every OS."""
    extra = any(value.uses() or value.is_graph_output() for value in node.outputs[1:])
    if extra or any(part is not None for part in cache):
        raise Unsupported("it uses a key-value cache or returns its scores")
    if any(node.attributes.get_int(f"{side}_window_size", -1) >= 0 for side in ("left", "right")):
        raise Unsupported("it has a sliding window")
    packed = q.rank == 3
    if packed:
        q = _heads(q, node.attributes["q_num_heads"].as_int())
        k, v = (_heads(x, node.attributes["kv_num_heads"].as_int()) for x in (k, v))
    if (heads := fixed_size(q, 1)) != fixed_size(k, 1):
        shared = np.arange(heads, dtype=np.int32) // (heads // fixed_size(k, 1))
        k, v = (mb.gather(x=x, indices=shared, axis=1) for x in (k, v))
    scale = node.attributes.get_float("scale") or 1 / math.sqrt(fixed_size(q, 3))
    scores = mb.matmul(x=mb.mul(x=q, y=scale), y=k, transpose_y=True)
    if cap := node.attributes.get_float("softcap", 0.0):
        scores = mb.mul(x=mb.tanh(x=mb.mul(x=scores, y=1 / cap)), y=cap)
    y = mb.matmul(x=_masked_softmax(node, scores, mask), y=mil.cast(v, mil.dtype(q)))
    if not packed:
        return y
    batch, _, length, width = sizes.sizes(y)
    return reshape(sizes.swap(y, 1, 2), [batch, length, sizes.product([heads, width])])


def _heads(x: Var, count: int) -> Var:
    shape = [*sizes.sizes(x)[:2], count, fixed_size(x, 2) // count]
    return sizes.swap(reshape(x, shape), 1, 2)


def _masked_softmax(node: ir.Node, scores: Var, mask: Var) -> Var:
    """Hidden scores become the lowest finite number, since the Neural Engine mishandles -inf."""
    lowest = float(np.finfo(mil.dtype(scores)).min)
    visible = None
    if mask is not None:
        if known(mask)[-1] not in (None, known(scores)[-1] or known(mask)[-1]):
            raise Unsupported("its mask is shorter than its keys")
        visible = mask
        if mil.is_float(mask):
            visible = mb.greater(x=mask, y=-np.inf)
            scores = mb.add(x=scores, y=mb.select(cond=visible, a=mask, b=0.0))
    if node.attributes.get_int("is_causal", 0):
        past = np.tri(fixed_size(scores, 2), fixed_size(scores, 3), dtype=bool)
        visible = mil.const(past) if visible is None else mb.logical_and(x=visible, y=past)
    if visible is None or (visible.val is not None and visible.val.all()):
        return mb.softmax(x=scores, axis=3)
    weights = mb.softmax(x=mb.select(cond=visible, a=scores, b=lowest), axis=3)
    return mb.mul(x=weights, y=mil.cast(visible, mil.dtype(scores)))  # A hidden row gives zeros.
