"""Giving float activations to a model that quantises them as it runs.

Dynamic quantisation rounds each activation to a grid that it has just measured. That rounding is
left out, so the result is another function: the same 8-bit weights, without the noise.
"""

import onnx_ir as ir

from normfold.runtime.graph.builder import Builder
from normfold.runtime.graph.ops import SELECTIONS
from normfold.runtime.graph.respelling import (
    CONTRIB,
    Respelling,
    Slots,
    dequantised,
    plus,
    respell_all,
    settings,
)
from normfold.runtime.graph.values import (
    OPSET,
    constant,
    is_constant,
    maker,
    op,
    operand,
    origin,
    sizes,
)


def respell_dynamic(model: ir.Model) -> bool:
    """Give float activations to a model of any opset, and say whether it quantised any."""
    for graph in model.graphs():  # A subgraph states none, and the spelling depends on it.
        graph.opset_imports.setdefault("", model.opset_imports.get("", OPSET))
    products = respell_all(model, _DYNAMIC)
    return respell_all(model, {("", "DequantizeLinear"): _unrounded}) or products


def is_dynamically_quantised(model: ir.Model) -> bool:
    kinds = ("DynamicQuantizeLinear", *(name for domain, name in _DYNAMIC if domain))
    return any(node.op_type in kinds for node in model.graph.all_nodes())


def _measured_by(codes: ir.Value | None) -> ir.Node | None:
    node = maker(origin(codes, SELECTIONS))
    return node if op(node) == "DynamicQuantizeLinear" else None


def _unrounded(b: Builder, node: ir.Node, x: Slots) -> ir.Value | None:
    """DequantizeLinear of what DynamicQuantizeLinear made, perhaps moved about since."""
    quantiser = _measured_by(x[0])
    if quantiser is None or list(x[1:3]) != list(quantiser.outputs[1:]):
        return None

    def moved(codes: ir.Value | None) -> ir.Value | None:
        mover = maker(codes)
        assert mover is not None and codes is not None
        if mover is quantiser:
            return quantiser.inputs[0]
        results = [ir.Value(name=b.unique(f"{v.name}.real")) for v in mover.outputs]
        inputs = [moved(mover.inputs[0]), *mover.inputs[1:]]
        b.node(mover.op_type, inputs, results, results[0].name, **settings(mover))
        return results[mover.outputs.index(codes)]

    return b.op("Identity", moved(x[0]))


def _scaled_product(b: Builder, node: ir.Node, x: Slots) -> ir.Value | None:
    """Cast(MatMulInteger(p, q)) · (p's scale · q's scale), and the same of ConvInteger."""
    for cast, both in ((maker(x[0]), maker(x[1])), (maker(x[1]), maker(x[0]))):
        if cast is None or both is None or (op(cast), op(both)) != ("Cast", "Mul"):
            continue
        product = maker(cast.inputs[0])
        if product is None or op(product) not in ("ConvInteger", "MatMulInteger"):
            continue
        p, q = product.inputs[:2]
        orders = (both.inputs, both.inputs[::-1])
        scales = next((s for s in orders if _scales(p, s[0]) and _scales(q, s[1])), None)
        if scales is None:
            continue
        left, right = (p, scales[0], operand(product, 2)), (q, scales[1], operand(product, 3))
        if op(product) == "ConvInteger":
            if _varies_only_along(scales[1], 1 - len(sizes(q) or ())):
                return b.op(
                    "Conv", dequantised(b, left), dequantised(b, right, 0), **settings(product)
                )
        elif _varies_only_along(scales[0], -2) and _varies_only_along(scales[1], -1):
            return b.op("MatMul", dequantised(b, left, -2), dequantised(b, right, -1))
    return None


def _scales(codes: ir.Value | None, scale: ir.Value | None) -> bool:
    """Whether this is the scale that was measured for the codes or, for stored ones, a constant."""
    quantiser = _measured_by(codes)
    if quantiser is None:
        return is_constant(codes) and is_constant(scale)
    return scale is quantiser.outputs[1]


def _varies_only_along(scale: ir.Value | None, axis: int) -> bool:
    array = constant(scale)
    if array is None or array.size == 1:
        return True
    return -array.ndim <= axis < 0 and array.shape[axis] == array.size


def _dynamic_matmul(b: Builder, node: ir.Node, x: Slots) -> ir.Value:
    return plus(b, b.op("MatMul", x[0], dequantised(b, x[1:4], -1)), x[4])


def _matmul_to_float(b: Builder, node: ir.Node, x: Slots) -> ir.Value:
    return plus(b, b.op("MatMul", dequantised(b, x[0:6:2], -2), dequantised(b, x[1:6:2], -1)), x[6])


def _like(b: Builder, node: ir.Node, domain: str, kind: str, inputs: Slots) -> Slots:
    """The float op of which a node is the quantised form, with the same attributes."""
    results = [ir.Value(name=v.name and b.unique(f"{v.name}.real")) for v in node.outputs]
    b.node(kind, inputs, results, node.name, **settings(node)).domain = domain
    return results


def _dynamic_lstm(b: Builder, node: ir.Node, x: Slots) -> Slots | None:
    """Its weights are transposed, with a scale for each direction or each of its columns."""
    weights = []
    for codes, scale, zero in ((x[1], x[8], x[9]), (x[2], x[10], x[11])):
        stored, step, shift = constant(codes), constant(scale), constant(zero)
        if stored is None or step is None or shift is None:
            return None
        step, shift = (p.astype(step.dtype).reshape(len(stored), -1, 1) for p in (step, shift))
        weights.append((stored.swapaxes(1, 2) - shift) * step)
    return _like(b, node, "", "LSTM", [x[0], *map(b.constant, weights), *x[3:8]])


def _qattention(b: Builder, node: ir.Node, x: Slots) -> Slots:
    real = dequantised(b, (x[0], x[3], x[6])), dequantised(b, (x[1], x[4], x[7]), -1)
    return _like(b, node, CONTRIB, "Attention", [*real, x[2], x[5], x[8]])


def _qembedding(b: Builder, node: ir.Node, x: Slots) -> Slots:
    real = [
        x[slot] and dequantised(b, (x[slot], x[slot + 6], x[slot + 11])) for slot in range(2, 7)
    ]
    return _like(b, node, CONTRIB, "EmbedLayerNormalization", [*x[:2], *real, x[7]])


_DYNAMIC: dict[tuple[str, str], Respelling] = {
    ("", "Mul"): _scaled_product,
    (CONTRIB, "DynamicQuantizeLSTM"): _dynamic_lstm,
    (CONTRIB, "DynamicQuantizeMatMul"): _dynamic_matmul,
    (CONTRIB, "MatMulIntegerToFloat"): _matmul_to_float,
    (CONTRIB, "QAttention"): _qattention,
    (CONTRIB, "QEmbedLayerNormalization"): _qembedding,
}
