"""Gradients of matrix products."""

import math
import string

import numpy as np
import onnx_ir as ir

from normfold.runtime.graph.builder import Tensor
from normfold.runtime.graph.einsum import read_terms
from normfold.runtime.graph.values import attribute, operands
from normfold.runtime.training.tape import Grads, Tape, shape


def gemm(t: Tape, node: ir.Node, dy: ir.Value) -> Grads:
    """y = α·A′B′ + β·C, where A′ is A or its transpose:  dA′ = α·dy·B′ᵀ,  dB′ = α·A′ᵀ·dy"""
    a, b, *bias = operands(node)
    alpha, beta = attribute(node, "alpha", 1.0), attribute(node, "beta", 1.0)
    flip_a, flip_b = attribute(node, "transA", 0), attribute(node, "transB", 0)

    def product(left: ir.Value, flip_left: int, right: ir.Value, flip_right: int) -> ir.Value:
        return t.op("Gemm", left, right, alpha=alpha, transA=flip_left, transB=flip_right)

    da = product(b, flip_b, dy, 1) if flip_a else product(dy, 0, b, 1 - flip_b)
    db = product(dy, 1, a, flip_a) if flip_b else product(a, 1 - flip_a, dy, 0)
    sizes = shape(node.outputs[0])
    return da, db, *(t.product(t.unbroadcast(dy, sizes, shape(c)), beta) for c in bias)


def matmul(t: Tape, node: ir.Node, dy: ir.Value) -> Grads:
    """dA = dy·Bᵀ and dB = Aᵀ·dy, summed over the axes along which each was broadcast."""
    a, b = operands(node)
    left = shape(a) if len(shape(a)) > 1 else (1, *shape(a))
    right = shape(b) if len(shape(b)) > 1 else (*shape(b), 1)
    if len(right) == 2:  # A stack of matrices times one matrix is one taller product.
        left = (math.prod(left[:-1]), left[-1])
    stack = np.broadcast_shapes(left[:-2], right[:-2])
    dy = t.reshape(dy, [*stack, left[-2], right[-1]])

    def flipped(value: ir.Value, sizes: tuple[int, ...]) -> ir.Value:
        rank = len(sizes)
        return t.transpose(t.reshape(value, sizes), [*range(rank - 2), rank - 1, rank - 2])

    da = t.unbroadcast(t.op("MatMul", dy, flipped(b, right)), [*stack, *left[-2:]], left)
    db = t.unbroadcast(t.op("MatMul", flipped(a, left), dy), [*stack, *right[-2:]], right)
    return t.reshape(da, shape(a)), t.reshape(db, shape(b))


def einsum(t: Tape, node: ir.Node, dy: ir.Value) -> Grads:
    """An operand's gradient is the Einsum of dy and the other operands.

    Axes of size 1 are dropped, so that none broadcasts, and one is added, so that none is a scalar.
    """
    xs, letters = operands(node), iter(string.ascii_letters)
    terms, result = read_terms(node, [len(shape(x)) for x in xs])
    one, names = next(letters), {label: next(letters) for label in dict.fromkeys("".join(terms))}

    def axes(term: str, like: ir.Value) -> list[tuple[str, int]]:
        pairs = zip(term, shape(like), strict=True)
        return [(one, 1), *((names[label], size) for label, size in pairs if size != 1)]

    def factor(term: str, like: ir.Value, value: ir.Value) -> tuple[str, Tensor]:
        labels, sizes = zip(*axes(term, like), strict=True)
        return "".join(labels), t.reshape(value, sizes)

    def gradient(slot: int) -> ir.Value:
        factors = [factor(result, node.outputs[0], dy)]
        factors += [factor(terms[i], x, x) for i, x in enumerate(xs) if i != slot]
        wanted = ""
        for label, size in axes(terms[slot], xs[slot]):
            if label in wanted:  # A diagonal.
                wanted += next(letters)
                factors.append((label + wanted[-1], np.eye(size, dtype=np.float32)))
                continue
            wanted += label
            if not any(label in term for term, _ in factors):  # It was simply summed over.
                factors.append((label, np.ones(size, np.float32)))
        equation = f"{','.join(term for term, _ in factors)}->{wanted}"
        dx = t.op("Einsum", *(value for _, value in factors), equation=equation)
        return t.reshape(dx, shape(xs[slot]))

    return tuple(map(gradient, range(len(xs))))
