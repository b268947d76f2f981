"""Palettes before iOS 18, which cannot have a scale for each channel.

The scales move behind the layer, (W s) x + b = (W x) s + b, where Core ML can fuse them with it.
"""

import numpy as np
import onnx_ir as ir

from normfold.converter.targets.coreml import mil
from normfold.runtime.base.types import Array
from normfold.runtime.graph.builder import Builder, builder_before
from normfold.runtime.graph.edits import make_names_unique, supersede
from normfold.runtime.graph.linear import Linear, read_linear
from normfold.runtime.graph.palettes import find_palette
from normfold.runtime.graph.quantised import Quantised, read_quantised
from normfold.runtime.graph.values import op

OLD_WIDTHS = (2, 4, 6)


def with_plain_palettes(model: ir.Model, version: int) -> ir.Model:
    """The model itself, unless it has palettes that need the change."""

    def scaled(graph: ir.Graph) -> list[Quantised]:
        found = (read_quantised(y) for node in graph.all_nodes() for y in node.outputs[:1])
        return [w for w in found if w and w.axis is not None and find_palette(w, OLD_WIDTHS)]

    if version >= mil.IOS18 or not scaled(model.graph):
        return model
    model = model.clone()
    for weights in scaled(model.graph):
        uses = weights.node.outputs[0].uses()
        if all(_can_scale_result(node, slot, weights) for node, slot in uses):
            _move_scales(weights)
    make_names_unique(model)
    return model


def _can_scale_result(node: ir.Node, slot: int, weights: Quantised) -> bool:
    if op(node) == "Gather":
        return slot == node.attributes.get_int("axis", 0) == 0 and weights.codes.ndim == 2
    layer = read_linear(node)
    if layer is None or slot != layer.weight_slot or layer.bias() is None:
        return False
    by_group = weights.scale.reshape(layer.groups, -1) if weights.axis == 0 else None
    return layer.quantised_by_output or (
        by_group is not None and (by_group == by_group[:, :1]).all()
    )


def _move_scales(weights: Quantised) -> None:
    """The palette keeps a power of two, so that the layer's sums are of their usual size."""
    sizes, old = np.abs(weights.scale.astype(np.float64)), weights.node.outputs[0]
    usual = max(np.median(sizes[sizes > 1e-3 * sizes.max()]) / 2 if sizes.any() else 1, 2.0**-24)
    unit = np.array(2.0 ** np.floor(np.log2(usual)), weights.scale.dtype)
    codes = (weights.codes.astype(np.int16) - weights.spread(weights.zero)).astype(np.int8)
    plain = builder_before(weights.node).op("DequantizeLinear", codes, unit, like=old)
    factors = weights.scale / unit
    for node, slot in old.uses():
        b, y, layer = builder_before(node), node.outputs[0], read_linear(node)
        inputs = [plain if place == slot else x for place, x in enumerate(node.inputs[:2])]
        attributes = {key: value for key, value in node.attributes.items() if key != "beta"}
        sums = b.op(node.op_type, *inputs, like=y, **attributes)  # type: ignore[arg-type]
        if layer is not None:
            supersede(y, _scaled_and_shifted(b, sums, layer, factors))
        elif weights.axis:
            supersede(y, b.op("Mul", sums, factors, like=y))
        else:
            b.inferring = True
            supersede(y, b.op("Mul", sums, b.op("Gather", factors[:, None], inputs[1]), like=y))


def _scaled_and_shifted(b: Builder, sums: ir.Value, layer: Linear, factors: Array) -> ir.Value:
    if not layer.quantised_by_output:
        factors = np.repeat(factors.reshape(layer.groups, -1)[:, 0], layer.outputs // layer.groups)
    trailing, bias = [1] * (-1 - layer.out_axis), layer.bias()
    assert bias is not None
    y = b.op("Mul", sums, factors.reshape(-1, *trailing), like=sums)
    if not bias.any():
        return y
    return b.op("Add", y, bias.reshape(*bias.shape, *trailing).astype(factors.dtype), like=sums)
