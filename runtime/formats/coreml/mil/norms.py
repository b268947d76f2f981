"""Readings of the MIL ops that normalise or reduce."""

from collections.abc import Callable

import numpy as np

from normfold.runtime.base.types import Array
from normfold.runtime.formats.coreml.builder import (
    Decoder,
    Unreadable,
    choose,
    dtype,
    fixed,
    positive,
    rank,
    sizes,
)
from normfold.runtime.formats.coreml.mil.elementwise import DTYPES
from normfold.runtime.graph.builder import Tensor


def batch_norm(
    b: Decoder,
    x: Tensor,
    mean: Array,
    variance: Array,
    gamma: Array | None = None,
    beta: Array | None = None,
    epsilon: float = 1e-5,
) -> Tensor:
    shape = (sizes(x)[1] or mean.size,)
    parameters = _with_defaults(b, x, shape, (gamma, 1), (beta, 0), (mean, 0), (variance, 1))
    return b.op("BatchNormalization", x, *parameters, epsilon=epsilon)


def instance_norm(
    b: Decoder,
    x: Tensor,
    gamma: Array | None = None,
    beta: Array | None = None,
    epsilon: float = 1e-5,
) -> Tensor:
    shape = tuple(fixed(sizes(x)[1:2])) if gamma is None else (sizes(x)[1] or gamma.size,)
    parameters = _with_defaults(b, x, shape, (gamma, 1), (beta, 0))
    return b.op("InstanceNormalization", x, *parameters, epsilon=epsilon)


def layer_norm(
    b: Decoder,
    x: Tensor,
    axes: list[int] | None = None,
    gamma: Array | None = None,
    beta: Array | None = None,
    epsilon: float = 1e-5,
) -> Tensor:
    every = range(rank(x))
    axes = sorted(positive(axis, rank(x)) for axis in axes or every)
    order = [axis for axis in every if axis not in axes] + axes  # ONNX normalises the last axes.
    x, start = b.transpose(x, order), rank(x) - len(axes)
    given = gamma if gamma is not None else beta
    parameters: list[Tensor]
    if given is None and None in sizes(x)[start:]:
        parameters = [b.op("Expand", np.ones((), dtype(x)), b.shape(x, start))]
    else:
        shape = sizes(x)[start:]
        shape = given.shape if given is not None and None in shape else shape
        parameters = _with_defaults(b, x, tuple(fixed(shape)), (gamma, 1), (beta, 0))
    y = b.op("LayerNormalization", x, *parameters, axis=start, epsilon=epsilon)
    return b.transpose(y, [order.index(axis) for axis in every])


def _with_defaults(
    b: Decoder, x: Tensor, shape: tuple[int, ...], *pairs: tuple[Array | None, float]
) -> list[Tensor]:
    """Parameters in x's type, each replaced by its default where it is absent."""
    for array, _ in pairs:
        if array is not None and array.shape != shape:
            raise ValueError(f"it has parameters of shape {array.shape} where {shape} is needed")
    return [
        np.full(shape, default, dtype(x)) if array is None else b.cast(array, dtype(x))
        for array, default in pairs
    ]


def l2_norm(b: Decoder, x: Tensor, epsilon: float = 1e-6) -> Tensor:
    energy = b.op("ReduceSumSquare", x, [positive(axis, rank(x)) for axis in (-3, -2, -1)])
    return b.op("Div", x, b.op("Sqrt", b.op("Add", energy, epsilon)))


def local_response_norm(
    b: Decoder, x: Tensor, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0
) -> Tensor:
    if size % 2 == 0:
        raise Unreadable("with an even size, for which Core ML does not define the window")
    added = list(range(rank(x), 4))  # ONNX Runtime takes four axes only.
    planes = b.reshape(x, [0, 0, 0, -1]) if rank(x) > 4 else b.unsqueeze(x, added)
    y = b.op("LRN", planes, size=size, alpha=alpha, beta=beta, bias=k)
    return b.reshape(y, b.shape(x)) if rank(x) > 4 else b.squeeze(y, added)


def softmax(b: Decoder, x: Tensor, axis: int = -1) -> Tensor:
    return b.op("Softmax", x, axis=positive(axis, rank(x)))


def reduction(op_type: str) -> Callable[..., Tensor]:
    def reading(
        b: Decoder, x: Tensor, axes: list[int] | None = None, keep_dims: bool = False
    ) -> Tensor:
        axes = sorted({positive(axis, rank(x)) for axis in axes or range(rank(x))})
        if op_type == "ReduceMean" and keep_dims and axes == [2, 3] and rank(x) == 4:
            return b.op("GlobalAveragePool", x)
        return b.op(op_type, x, axes, keepdims=int(keep_dims))

    return reading


def extreme_index(op_type: str) -> Callable[..., Tensor]:
    def reading(
        b: Decoder, x: Tensor, axis: int = -1, keep_dims: bool = False, output_dtype: str = "int32"
    ) -> Tensor:
        y = b.op(op_type, x, axis=positive(axis, rank(x)), keepdims=int(keep_dims))
        return b.cast(y, choose(DTYPES, output_dtype, "output_dtype"))

    return reading


def cumsum(
    b: Decoder, x: Tensor, axis: int = 0, exclusive: bool = False, reverse: bool = False
) -> Tensor:
    along = np.array(positive(axis, rank(x)), np.int64)
    return b.op("CumSum", x, along, exclusive=int(exclusive), reverse=int(reverse))
