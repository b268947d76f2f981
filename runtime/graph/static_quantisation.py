"""Statically quantised ops that compute in integers, as QDQ: the same function in float ops."""

from typing import Any

import numpy as np
import onnx_ir as ir

from normfold.runtime.graph.builder import Builder
from normfold.runtime.graph.respelling import (
    CONTRIB,
    Respelling,
    Slots,
    dequantised,
    settings,
)
from normfold.runtime.graph.values import (
    OPSET,
    constant,
    operand,
)

_NEAR_OVERFLOW = 2**30  # Half of int32's range, which no bias of a live channel comes near.


def may_overflow(node: ir.Node) -> bool:
    """Whether a layer's int32 bias leaves its sums little room.

    ONNX Runtime's quantiser gives a dead channel the largest bias that fits, and the kernel then
    wraps around on some inputs.
    """
    slot = {"QLinearConv": 8, "QGemm": 6}.get(node.op_type)
    bias = None if slot is None else constant(operand(node, slot))
    return bias is not None and bool((np.abs(bias.astype(np.int64)) > _NEAR_OVERFLOW).any())


def quantised(b: Builder, y: ir.Value, scale: ir.Value | None, zero: Any, like: Any) -> ir.Value:
    """A zero point that is left out has the type of the codes `like`."""
    if zero is None and like.dtype is not None:
        zero = np.zeros((), like.dtype.numpy())
    return b.op("QuantizeLinear", y, scale, zero)


def _bias(b: Builder, x: Slots, slot: int, scales: Slots) -> ir.Value | None:
    """An int32 bias counts in steps of the product of two scales."""
    if x[slot] is None:
        return None
    return b.op("Mul", b.op("Cast", x[slot], to=ir.DataType.FLOAT), b.op("Mul", *scales))


def _qlinear_conv(b: Builder, node: ir.Node, x: Slots) -> ir.Value | None:
    if node.attributes.get_int("channels_last", 0):
        return None
    inputs = dequantised(b, x[0:3]), dequantised(b, x[3:6], 0), _bias(b, x, 8, (x[1], x[4]))
    y = b.op("Conv", *filter(None, inputs), **settings(node, "channels_last"))
    return quantised(b, y, x[6], x[7], x[0])


def _qlinear_pair(kind: str) -> Respelling:
    def respelling(b: Builder, node: ir.Node, x: Slots) -> ir.Value:
        y = b.op(kind, dequantised(b, x[0:3], -2), dequantised(b, x[3:6], -1))
        return quantised(b, y, x[6], x[7], x[0])

    return respelling


def _qlinear_single(kind: str) -> Respelling:
    def respelling(b: Builder, node: ir.Node, x: Slots) -> ir.Value | None:
        if node.attributes.get_int("channels_last", 0):
            return None
        y = b.op(kind, dequantised(b, x[0:3]), **settings(node, "channels_last"))
        return quantised(b, y, x[3], x[4], x[0])

    return respelling


def _qlinear_softmax(b: Builder, node: ir.Node, x: Slots) -> ir.Value:
    real, axis = dequantised(b, x[0:3]), node.attributes.get_int("axis", -1)
    if node.attributes.get_int("opset", OPSET) >= 13 or axis == -1:
        y = b.op("Softmax", real, axis=axis)
    else:  # It then took in all later axes too.
        rows = b.op("Softmax", b.op("Flatten", real, axis=axis), axis=1)
        y = b.op("Reshape", rows, b.op("Shape", real))
    return quantised(b, y, x[3], x[4], x[0])


def _qlinear_concat(b: Builder, node: ir.Node, x: Slots) -> ir.Value:
    parts = (dequantised(b, x[start : start + 3]) for start in range(2, len(node.inputs), 3))
    return quantised(b, b.op("Concat", *parts, **settings(node)), x[0], x[1], x[2])


def _qlinear_where(b: Builder, node: ir.Node, x: Slots) -> ir.Value:
    y = b.op("Where", x[0], dequantised(b, x[1:4]), dequantised(b, x[4:7]))
    return quantised(b, y, x[7], x[8], x[1])


def _qgemm(b: Builder, node: ir.Node, x: Slots) -> ir.Value:
    weights = dequantised(b, x[3:6], 1 - node.attributes.get_int("transB", 0))
    inputs = dequantised(b, x[0:3]), weights, _bias(b, x, 6, (x[1], x[4]))
    beta = node.attributes.get_float("alpha", 1.0)  # Its alpha scales the bias too.
    y = b.op("Gemm", *filter(None, inputs), beta=beta, **settings(node))
    return y if x[7] is None else quantised(b, y, x[7], x[8], x[0])


AS_QDQ: dict[tuple[str, str], Respelling] = {
    ("", "QLinearConv"): _qlinear_conv,
    ("", "QLinearMatMul"): _qlinear_pair("MatMul"),
    (CONTRIB, "QGemm"): _qgemm,
    (CONTRIB, "QLinearConcat"): _qlinear_concat,
    (CONTRIB, "QLinearConv"): _qlinear_conv,
    (CONTRIB, "QLinearSoftmax"): _qlinear_softmax,
    (CONTRIB, "QLinearWhere"): _qlinear_where,
    **{(CONTRIB, f"QLinear{kind}"): _qlinear_pair(kind) for kind in ("Add", "Mul")},
    **{
        (CONTRIB, f"QLinear{kind}"): _qlinear_single(kind)
        for kind in ("AveragePool", "GlobalAveragePool", "LeakyRelu", "Sigmoid")
    },
}
