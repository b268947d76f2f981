"""The fused ops that ONNX Runtime's optimisers leave in a model, as standard ops.

A form that has no respelling stays as it is: an ONNX output keeps it, and other targets refuse it.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from normfold.converter.passes.canonical import fused_attention
from normfold.runtime.graph.builder import Builder
from normfold.runtime.graph.respelling import CONTRIB, Respelling, Slots, plus, settings
from normfold.runtime.graph.values import is_read, rank

_PARAMETERS = {
    # activation: the attributes that a fused op lists, in order
    **dict.fromkeys(("HardSwish", "Relu", "Sigmoid", "Softplus", "Softsign", "Tanh"), ()),
    **dict.fromkeys(("Elu", "LeakyRelu", "ThresholdedRelu"), ("alpha",)),
    "Clip": ("min", "max"),
    "HardSigmoid": ("alpha", "beta"),
    "Selu": ("alpha", "gamma"),
}
_SKIP_EPSILON = 1e-12  # The default of the skip and embedding norms.


def _fused_conv(b: Builder, node: ir.Node, x: Slots) -> ir.Value | None:
    """activation(Conv(x) + z)"""
    kind = node.attributes.get_string("activation", "")
    numbers = node.attributes.get_floats("activation_params", ())
    if kind and kind not in _PARAMETERS:
        return None
    window = settings(node, "activation", "activation_params")
    y = plus(b, b.op("Conv", *filter(None, x[:3]), **window), x[3])
    if kind == "Clip":
        return b.op("Clip", y, *(_number(b, bound, x[1]) for bound in numbers))
    return _activated(b, kind, y, numbers) if kind else y


def _fused_gemm(b: Builder, node: ir.Node, x: Slots) -> ir.Value | None:
    kind = node.attributes.get_string("activation", "")
    if kind not in _PARAMETERS or kind == "Clip":
        return None
    own = [name for name in node.attributes if name.startswith("activation")]
    y = b.op("Gemm", *filter(None, x[:3]), **settings(node, *own))
    numbers = [node.attributes.get_float(f"activation_{name}") for name in _PARAMETERS[kind]]
    return _activated(b, kind, y, numbers)


def _activated(b: Builder, kind: str, y: ir.Value, numbers: Sequence[float | None]) -> ir.Value:
    attributes: dict[str, Any] = dict(zip(_PARAMETERS[kind], numbers, strict=False))
    return b.op(kind, y, **attributes)


def _fused_matmul(b: Builder, node: ir.Node, x: Slots) -> ir.Value | None:
    """`transBatch` moves the first axis to just before the last; `trans` then swaps those two."""
    orders = []
    for side, value in zip("AB", x, strict=False):
        flips, rolls = (node.attributes.get_int(key + side, 0) for key in ("trans", "transBatch"))
        if (flips or rolls) and rank(value) is None:
            return None
        order = list(range(rank(value) or 0))
        if rolls:
            order = [*order[1:-1], 0, order[-1]]
        orders.append([*order[:-2], *order[-2:][::-1]] if flips else order)
    pair = (
        value if order == sorted(order) else b.op("Transpose", value, perm=order)
        for value, order in zip(x, orders, strict=False)
    )
    y, alpha = b.op("MatMul", *pair), node.attributes.get_float("alpha", 1.0)
    return y if alpha == 1 else b.op("Mul", y, _number(b, alpha, x[0]))


def _number(b: Builder, number: float, like: ir.Value | None) -> ir.Value:
    """A scalar in a tensor's type, which need not be known yet."""
    return b.op("CastLike", np.array(number, np.float32), like)


def _gelu(approximate: str) -> Respelling:
    def respelling(b: Builder, node: ir.Node, x: Slots) -> ir.Value:
        assert x[0] is not None
        return b.op("Gelu", plus(b, x[0], x[1]), approximate=approximate)

    return respelling


def _quick_gelu(b: Builder, node: ir.Node, x: Slots) -> ir.Value:
    """x sigmoid(alpha x), which with an alpha of 1 is SiLU."""
    alpha = node.attributes.get_float("alpha", 1.702)
    scaled = x[0] if alpha == 1 else b.op("Mul", x[0], _number(b, alpha, x[0]))
    return b.op("Mul", x[0], b.op("Sigmoid", scaled))


def _rms_norm(b: Builder, x: Slots, axes: list[int], epsilon: float) -> ir.Value:
    """x / sqrt(mean(x²) + epsilon) · gain. The squares are float32, as in the fused op."""
    wide = b.op("Cast", x[0], to=ir.DataType.FLOAT)
    mean = b.op("ReduceMean", b.op("Mul", wide, wide), axes)
    unit = b.op("Div", wide, b.op("Sqrt", b.op("Add", mean, epsilon)))
    return b.op("Mul", b.op("CastLike", unit, x[1]), x[1])


def _simplified_norm(b: Builder, node: ir.Node, x: Slots) -> ir.Value | None:
    axis = node.attributes.get_int("axis", -1)
    if any(map(is_read, node.outputs[1:])) or (axis >= 0 and rank(x[0]) is None):
        return None
    axes = range(axis, 0 if axis < 0 else rank(x[0]) or 0)
    return _rms_norm(b, x, list(axes), node.attributes.get_float("epsilon", 1e-5))


def _skip_norm(b: Builder, node: ir.Node, x: Slots) -> Slots | None:
    """The norm of input + bias + skip. That sum is the fourth output."""
    if any(map(is_read, node.outputs[1:3])):
        return None
    assert x[0] is not None
    simplified = node.op_type == "SkipSimplifiedLayerNormalization"
    total = b.op("Add", plus(b, x[0], x[3 if simplified else 4]), x[1])
    epsilon = node.attributes.get_float("epsilon", _SKIP_EPSILON)
    if simplified:
        return _rms_norm(b, (total, x[2]), [-1], epsilon), None, None, total
    y = b.op("LayerNormalization", total, *filter(None, x[2:4]), epsilon=epsilon)
    return y, None, None, total


def _embedding_norm(b: Builder, node: ir.Node, x: Slots) -> Slots:
    """The norm of the rows for word, position and segment; the count of tokens; and that sum."""
    ids, segments, words, positions, kinds, gamma, beta, mask, places = x[:9]
    if places is None:
        rows = b.op("Slice", positions, [0], b.op("Shape", ids, start=1), [0])
    else:
        rows = b.op("Gather", positions, places)
    total = b.op("Add", b.op("Gather", words, ids), rows)
    if segments is not None and kinds is not None:
        total = b.op("Add", total, b.op("Gather", kinds, segments))
    epsilon = node.attributes.get_float("epsilon", _SKIP_EPSILON)
    y = b.op("LayerNormalization", total, gamma, beta, epsilon=epsilon)
    if mask is None:
        zero = ir.tensor(np.zeros(1, np.int32))
        return y, b.op("ConstantOfShape", b.op("Shape", ids, end=1), value=zero), total
    kept = b.op("Cast", b.op("Equal", mask, np.array(1, np.int32)), to=ir.DataType.INT32)
    return y, b.op("ReduceSum", kept, [1], keepdims=0), total


FUSED: dict[tuple[str, str], Respelling] = {
    ("", "SimplifiedLayerNormalization"): _simplified_norm,
    (CONTRIB, "Attention"): fused_attention.attention,
    (CONTRIB, "BiasGelu"): _gelu("none"),
    (CONTRIB, "EmbedLayerNormalization"): _embedding_norm,
    (CONTRIB, "FastGelu"): _gelu("tanh"),
    (CONTRIB, "FusedConv"): _fused_conv,
    (CONTRIB, "FusedGemm"): _fused_gemm,
    (CONTRIB, "FusedMatMul"): _fused_matmul,
    (CONTRIB, "Gelu"): _gelu("none"),
    (CONTRIB, "MultiHeadAttention"): fused_attention.multi_head_attention,
    (CONTRIB, "QuickGelu"): _quick_gelu,
    (CONTRIB, "SkipLayerNormalization"): _skip_norm,
    (CONTRIB, "SkipSimplifiedLayerNormalization"): _skip_norm,
    (CONTRIB, "TransposeMatMul"): _fused_matmul,
}
