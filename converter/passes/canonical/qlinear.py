"""Statically quantised ops that compute in integers, as QDQ: the same function in float ops."""

from typing import Any

import numpy as np
import onnx_ir as ir

from normfold.converter.passes.canonical.canonicalise import canonicalise
from normfold.runtime.graph.builder import Builder
from normfold.runtime.graph.dynamic_quantisation import respell_dynamic
from normfold.runtime.graph.ops import MOVES_DATA, SELECTIONS
from normfold.runtime.graph.respelling import (
    CONTRIB,
    Respelling,
    Slots,
    dequantised,
    respell_all,
    settings,
)
from normfold.runtime.graph.values import (
    OPSET,
    is_read,
    maker,
    op,
    operand,
    origin,
    rank,
)

_FLOAT_ACTIVATIONS = (
    "The source quantises its activations as it runs. The output keeps its 8-bit weights, and "
    "computes in floats."
)


def respell_quantised(model: ir.Model) -> list[str]:
    """Leave a canonical model no op that computes on codes. Returns notes for the user."""
    dynamic = respell_dynamic(model)
    if respell_all(model, _STATIC):
        canonicalise(model)  # Types were unknown from the first op that is not a standard one.
    respell_all(model, {("", "MaxPool"): _on_codes, ("", "Resize"): _on_codes})
    return [_FLOAT_ACTIVATIONS] if dynamic else []


def _codes(b: Builder, y: ir.Value, scale: ir.Value | None, zero: Any, like: Any) -> ir.Value:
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
    return _codes(b, y, x[6], x[7], x[0])


def _qlinear_pair(kind: str) -> Respelling:
    def respelling(b: Builder, node: ir.Node, x: Slots) -> ir.Value:
        y = b.op(kind, dequantised(b, x[0:3], -2), dequantised(b, x[3:6], -1))
        return _codes(b, y, x[6], x[7], x[0])

    return respelling


def _qlinear_single(kind: str) -> Respelling:
    def respelling(b: Builder, node: ir.Node, x: Slots) -> ir.Value | None:
        if node.attributes.get_int("channels_last", 0):
            return None
        y = b.op(kind, dequantised(b, x[0:3]), **settings(node, "channels_last"))
        return _codes(b, y, x[3], x[4], x[0])

    return respelling


def _qlinear_softmax(b: Builder, node: ir.Node, x: Slots) -> ir.Value:
    real, axis = dequantised(b, x[0:3]), node.attributes.get_int("axis", -1)
    if node.attributes.get_int("opset", OPSET) >= 13 or axis == -1:
        y = b.op("Softmax", real, axis=axis)
    else:  # It then took in all later axes too.
        rows = b.op("Softmax", b.op("Flatten", real, axis=axis), axis=1)
        y = b.op("Reshape", rows, b.op("Shape", real))
    return _codes(b, y, x[3], x[4], x[0])


def _qlinear_concat(b: Builder, node: ir.Node, x: Slots) -> ir.Value:
    parts = (dequantised(b, x[start : start + 3]) for start in range(2, len(node.inputs), 3))
    return _codes(b, b.op("Concat", *parts, **settings(node)), x[0], x[1], x[2])


def _qlinear_where(b: Builder, node: ir.Node, x: Slots) -> ir.Value:
    y = b.op("Where", x[0], dequantised(b, x[1:4]), dequantised(b, x[4:7]))
    return _codes(b, y, x[7], x[8], x[1])


def _qgemm(b: Builder, node: ir.Node, x: Slots) -> ir.Value:
    weights = dequantised(b, x[3:6], 1 - node.attributes.get_int("transB", 0))
    inputs = dequantised(b, x[0:3]), weights, _bias(b, x, 6, (x[1], x[4]))
    beta = node.attributes.get_float("alpha", 1.0)  # Its alpha scales the bias too.
    y = b.op("Gemm", *filter(None, inputs), beta=beta, **settings(node))
    return y if x[7] is None else _codes(b, y, x[7], x[8], x[0])


def _on_codes(b: Builder, node: ir.Node, x: Slots) -> ir.Value | None:
    """A MaxPool or Resize that takes codes as they are, since it keeps their grid."""
    assert x[0] is not None
    kind = x[0].dtype
    if kind not in (ir.DataType.INT8, ir.DataType.UINT8) or any(map(is_read, node.outputs[1:])):
        return None
    rest, quantiser = node.inputs[1:], maker(origin(x[0], SELECTIONS))
    picks = node.attributes.get_string("mode", "nearest") == "nearest"
    if picks and quantiser and op(quantiser) == "QuantizeLinear" and rank(quantiser.inputs[1]) == 0:
        scale, zero = quantiser.inputs[1], operand(quantiser, 2)
        y = b.op(node.op_type, dequantised(b, (x[0], scale, zero)), *rest, **settings(node))
        return _codes(b, y, scale, zero, x[0])
    if op(maker(origin(x[0], MOVES_DATA))) != "QuantizeLinear":
        return None
    y = b.op(node.op_type, b.op("Cast", x[0], to=ir.DataType.FLOAT), *rest, **settings(node))
    return b.op("Cast", y, to=kind)


_STATIC: dict[tuple[str, str], Respelling] = {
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
