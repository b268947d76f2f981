"""Readings of the MIL ops that work on each element alone: activations, arithmetic, logic."""

import math
from collections.abc import Callable

import numpy as np

from normfold.runtime.base.types import Array
from normfold.runtime.formats.coreml.builder import Decoder, choose, dtype, positive, rank, sizes
from normfold.runtime.graph.builder import Tensor

DTYPES = {
    "bool": np.bool_, "fp16": np.float16, "fp32": np.float32, "fp64": np.float64,
    "int8": np.int8, "int16": np.int16, "int32": np.int32, "int64": np.int64,
    "uint8": np.uint8, "uint16": np.uint16,
}  # fmt: skip


def unary(op_type: str) -> Callable[..., Tensor]:
    def reading(b: Decoder, x: Tensor) -> Tensor:
        return b.op(op_type, x)

    return reading


def binary(op_type: str) -> Callable[..., Tensor]:
    def reading(b: Decoder, x: Tensor, y: Tensor) -> Tensor:
        return b.op(op_type, x, y)

    return reading


def per_channel(b: Decoder, vector: Array, x: Tensor, axis: int = 1) -> Tensor:
    """A vector of x's type, shaped to broadcast along one of its axes."""
    axis = positive(axis, rank(x))
    if vector.size != 1 and sizes(x)[axis] not in (None, vector.size):
        raise ValueError(f"it has {vector.size} values for {sizes(x)[axis]} channels")
    return b.cast(vector.reshape(-1, *[1] * (rank(x) - 1 - axis)), dtype(x))


def linear_activation(b: Decoder, x: Tensor, alpha: float, beta: float = 0.0) -> Tensor:
    x = x if alpha == 1 else b.op("Mul", x, alpha)
    return x if beta == 0 else b.op("Add", x, beta)


def relu6(b: Decoder, x: Tensor) -> Tensor:
    return b.op("Clip", x, 0.0, 6.0)


def clip(b: Decoder, x: Tensor, alpha: float, beta: float) -> Tensor:
    return b.op("Clip", x, alpha, beta)


def threshold(b: Decoder, x: Tensor, alpha: float) -> Tensor:
    return b.op("Clip", x, alpha)


def leaky_relu(b: Decoder, x: Tensor, alpha: float = 0.01) -> Tensor:
    return b.op("LeakyRelu", x, alpha=alpha)


def clamped_relu(b: Decoder, x: Tensor, alpha: float, beta: float) -> Tensor:
    if alpha == 0 and beta >= 0:
        return b.op("Clip", x, 0.0, beta)
    return b.op("Clip", b.op("LeakyRelu", x, alpha=alpha), None, beta)


def thresholded_relu(b: Decoder, x: Tensor, alpha: float = 1.0) -> Tensor:
    """ONNX's op of this name drops x == alpha, which MIL keeps."""
    return b.op("Where", b.op("Less", x, alpha), 0.0, x)


def prelu(b: Decoder, x: Tensor, alpha: Array) -> Tensor:
    return b.op("PRelu", x, per_channel(b, alpha, x))


def elu(b: Decoder, x: Tensor, alpha: float = 1.0) -> Tensor:
    return b.op("Elu", x, alpha=alpha)


def sigmoid_hard(b: Decoder, x: Tensor, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return b.op("HardSigmoid", x, alpha=alpha, beta=beta)


def scaled_tanh(b: Decoder, x: Tensor, alpha: float = 1.0, beta: float = 1.0) -> Tensor:
    return linear_activation(b, b.op("Tanh", linear_activation(b, x, beta)), alpha)


def softplus_parametric(b: Decoder, x: Tensor, alpha: Array, beta: Array) -> Tensor:
    y = b.op("Softplus", b.op("Mul", x, per_channel(b, beta, x)))
    return b.op("Mul", y, per_channel(b, alpha, x))


def silu(b: Decoder, x: Tensor) -> Tensor:
    return b.op("Mul", x, b.op("Sigmoid", x))


def gelu(b: Decoder, x: Tensor, mode: str = "EXACT") -> Tensor:
    if mode == "SIGMOID_APPROXIMATION":
        return b.op("Mul", x, b.op("Sigmoid", b.op("Mul", x, 1.702)))
    forms = {"EXACT": "none", "TANH_APPROXIMATION": "tanh"}
    return b.op("Gelu", x, approximate=choose(forms, mode, "mode"))


def inverse(b: Decoder, x: Tensor, epsilon: float = 1e-4) -> Tensor:
    return b.op("Reciprocal", linear_activation(b, x, 1, epsilon))


def rsqrt(b: Decoder, x: Tensor, epsilon: float = 1e-12) -> Tensor:
    return b.op("Reciprocal", b.op("Sqrt", linear_activation(b, x, 1, epsilon)))


def log(b: Decoder, x: Tensor, epsilon: float = 1e-45) -> Tensor:
    return b.op("Log", linear_activation(b, x, 1, epsilon))


def exp2(b: Decoder, x: Tensor) -> Tensor:
    if dtype(x).kind == "f":
        return b.op("Pow", 2.0, x)
    return b.cast(b.op("Pow", 2.0, b.cast(x, np.float32)), dtype(x))


def square(b: Decoder, x: Tensor) -> Tensor:
    return b.op("Mul", x, x)


def not_equal(b: Decoder, x: Tensor, y: Tensor) -> Tensor:
    return b.op("Not", b.op("Equal", x, y))


def mod(b: Decoder, x: Tensor, y: Tensor) -> Tensor:
    """The remainder with the sign of y. For floats ONNX has only the one with the sign of x."""
    if dtype(x).kind != "f":
        return b.op("Mod", x, y)
    rest = b.op("Mod", x, y, fmod=1)
    opposed = b.op("Less", b.op("Mul", b.op("Sign", rest), b.op("Sign", y)), 0.0)
    return b.op("Where", opposed, b.op("Add", rest, y), rest)


def floor_div(b: Decoder, x: Tensor, y: Tensor) -> Tensor:
    if dtype(x).kind == "f":
        return b.op("Floor", b.op("Div", x, y))
    return b.op("Div", b.op("Sub", x, b.op("Mod", x, y)), y)


def select(builder: Decoder, cond: Tensor, a: Tensor, b: Tensor) -> Tensor:
    if dtype(a).kind == "f" or dtype(a) == np.int32:
        return builder.op("Where", cond, a, b)
    # ONNX Runtime has no kernel for booleans and short integers.
    wide = builder.op("Where", cond, builder.cast(a, np.int32), builder.cast(b, np.int32))
    return builder.cast(wide, dtype(a))


def cast(b: Decoder, x: Tensor, dtype: str) -> Tensor:
    return b.cast(x, choose(DTYPES, dtype, "dtype"))


def quantize(
    b: Decoder,
    input: Tensor,
    scale: Array,
    output_dtype: str,
    zero_point: Array | None = None,
    axis: int = 0,
) -> Tensor:
    to = choose({"int8": np.int8, "uint8": np.uint8}, output_dtype, "output_dtype")
    x = b.cast(input, np.float32)
    return b.op("QuantizeLinear", x, *_quantisation(scale, zero_point, np.dtype(to)), axis=axis)


def dequantize(
    b: Decoder, input: Tensor, scale: Array, zero_point: Array | None = None, axis: int = 0
) -> Tensor:
    y = b.op("DequantizeLinear", input, *_quantisation(scale, zero_point, dtype(input)), axis=axis)
    return b.cast(y, scale.dtype)


def _quantisation(scale: Array, zero: Array | None, kind: np.dtype) -> list[Array]:
    """ONNX wants the scale and the zero point in one shape."""
    pair = np.broadcast_arrays(
        scale.astype(np.float32), np.zeros((), kind) if zero is None else zero
    )
    return [array.reshape(()) if math.prod(array.shape) == 1 else array for array in pair]
