"""Readings of the MIL ops that multiply matrices."""

import numpy as np

from normfold.runtime.formats.coreml.builder import Decoder, dtype, fixed, rank, sizes
from normfold.runtime.graph.builder import Tensor


def linear(b: Decoder, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    outputs, inputs = fixed(sizes(weight))
    if sizes(x)[-1] not in (None, inputs):
        raise ValueError(f"its weights take {inputs} values but its input has {sizes(x)[-1]}")
    if bias is not None and sizes(bias) != (outputs,):
        raise ValueError(f"its bias has shape {sizes(bias)} for {outputs} outputs")
    weight = b.cast(weight, dtype(x))
    bias = None if bias is None else b.cast(bias, dtype(x))
    if rank(x) == 2 and dtype(x).kind == "f":
        return b.op("Gemm", x, weight, bias, transB=1)
    y = b.op("MatMul", x, b.transpose(weight, [1, 0]))
    return y if bias is None else b.op("Add", y, bias)


def matmul(
    b: Decoder, x: Tensor, y: Tensor, transpose_x: bool = False, transpose_y: bool = False
) -> Tensor:
    kind = dtype(y) if isinstance(x, np.ndarray) else dtype(x)  # A constant may be of another.
    x, y = _flipped(b, x) if transpose_x else x, _flipped(b, y) if transpose_y else y
    return b.op("MatMul", b.cast(x, kind), b.cast(y, kind))


def _flipped(b: Decoder, x: Tensor) -> Tensor:
    return x if rank(x) < 2 else b.transpose(x, [*range(rank(x) - 2), -1, -2])


def einsum(b: Decoder, values: list[Tensor], equation: str) -> Tensor:
    return b.op("Einsum", *values, equation=equation)


def scaled_dot_product_attention(
    b: Decoder, query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None
) -> Tensor:
    (width,) = fixed(sizes(query)[-1:])
    scores = b.op("MatMul", b.op("Mul", query, width**-0.5), _flipped(b, key))
    if attn_mask is not None and dtype(attn_mask) == np.bool_:
        scores = b.op("Where", attn_mask, scores, -np.inf)
    elif attn_mask is not None:
        scores = b.op("Add", scores, b.cast(attn_mask, dtype(scores)))
    return b.op("MatMul", b.op("Softmax", scores, axis=-1), value)
