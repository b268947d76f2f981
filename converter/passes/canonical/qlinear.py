"""Leaving a quantised model only ops that compute in floats, as targets for apps need."""

import onnx_ir as ir

from normfold.converter.passes.canonical.canonicalise import canonicalise
from normfold.runtime.graph.builder import Builder
from normfold.runtime.graph.dynamic_quantisation import respell_dynamic
from normfold.runtime.graph.ops import MOVES_DATA, SELECTIONS
from normfold.runtime.graph.respelling import (
    Slots,
    dequantised,
    respell_all,
    settings,
)
from normfold.runtime.graph.static_quantisation import AS_QDQ, quantised
from normfold.runtime.graph.values import (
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
    if respell_all(model, AS_QDQ):
        canonicalise(model)  # Types were unknown from the first op that is not a standard one.
    respell_all(model, {("", "MaxPool"): _on_codes, ("", "Resize"): _on_codes})
    return [_FLOAT_ACTIVATIONS] if dynamic else []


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
        return quantised(b, y, scale, zero, x[0])
    if op(maker(origin(x[0], MOVES_DATA))) != "QuantizeLinear":
        return None
    y = b.op(node.op_type, b.op("Cast", x[0], to=ir.DataType.FLOAT), *rest, **settings(node))
    return b.op("Cast", y, to=kind)
