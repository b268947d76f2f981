"""Making a float16 graph round in Core AI as it does in ONNX: once, at each op's result.

Narrowing counts on that. But Apple's runtime sums some ops in float16, and coreai-onnx spells
others out in float16 steps, whose squares and sums overflow where the op's result would not.
Convolutions sum in float32, so an op becomes one where it can. The rest compute in float32.
"""

import math

import numpy as np
import onnx_ir as ir

from normfold.converter.passes.half.report import HalfReport, Repair
from normfold.runtime.graph.builder import builder_after, builder_before
from normfold.runtime.graph.edits import supersede
from normfold.runtime.graph.linear import read_linear
from normfold.runtime.graph.source_names import source_name
from normfold.runtime.graph.values import attribute, extent, fixed_shape, op, operands

_HALF = ir.DataType.FLOAT16

_IN_STEPS = frozenset(
    "AveragePool CumSum Einsum GlobalLpPool InstanceNormalization LRN LSTM LpNormalization LpPool "
    "Mean MeanVarianceNormalization ReduceL2 ReduceLogSum ReduceSumSquare".split()
)
_MOST_TERMS = 256
"""A float16 sum of this many products is about 2e-3 off, a fifth of a whole model's limit."""


def hold_float16(model: ir.Model, report: HalfReport) -> None:
    widened = []
    for node in list(model.graph.all_nodes()):
        if not any(value.dtype == _HALF for value in node.outputs):
            continue
        if (result := _product_as_conv(node) or _pool_as_conv(node)) is not None:
            supersede(node.outputs[0], result)
        elif op(node) in _IN_STEPS or _terms(node) > _MOST_TERMS:
            _widen(node)
            widened.append(source_name(node))
    if widened:
        count = "1 op" if len(widened) == 1 else f"{len(widened)} ops"
        detail = "Core AI would round or overflow inside the op"
        report.repairs.append(Repair(widened[0], "float32", detail, f"{count} in float32"))
        report.float32_ops += widened


def _product_as_conv(node: ir.Node) -> ir.Value | None:
    """x W + b, as a 1×1 convolution of each row of x."""
    if op(node) not in ("Gemm", "MatMul") or (layer := read_linear(node)) is None:
        return None
    shape, bias = fixed_shape(node.outputs[0]), layer.bias()
    if layer.in_axis != -1 or layer.alpha != 1 or layer.quantised or shape is None:
        return None
    if bias is None or bias.size != layer.outputs:
        return None
    b = builder_before(node)
    filters = np.ascontiguousarray(layer.grouped(layer.weights())[0])[..., None, None]
    rows = b.op("Reshape", layer.x, [-1, layer.inputs, 1, 1])
    sums = b.op("Conv", rows, filters, bias.ravel().astype(np.float16), kernel_shape=[1, 1])
    return b.op("Reshape", sums, shape, like=node.outputs[0])


def _pool_as_conv(node: ir.Node) -> ir.Value | None:
    """An average in which every window has the same count, as a depthwise convolution."""
    if op(node) != "AveragePool" or (channels := extent(node.inputs[0], 1)) is None:
        return None
    kernel, pads = attribute(node, "kernel_shape", ()), attribute(node, "pads", None)
    same = attribute(node, "auto_pad", "NOTSET").startswith("SAME")
    uneven = any(pads or ()) and not attribute(node, "count_include_pad", 0)
    weight = 1 / math.prod(kernel)
    if len(kernel) != 2 or same or uneven or attribute(node, "ceil_mode", 0):
        return None
    if weight < np.finfo(np.float16).smallest_normal:
        return None
    return builder_before(node).op(
        "Conv",
        node.inputs[0],
        np.full((channels, 1, *kernel), weight, np.float16),
        like=node.outputs[0],
        group=channels,
        kernel_shape=kernel,
        pads=pads,
        strides=attribute(node, "strides", None),
        dilations=attribute(node, "dilations", None),
    )


def _terms(node: ir.Node) -> float:
    """How many products the runtime adds up in float16 for one result."""
    if op(node) == "ConvTranspose":
        if (shape := fixed_shape(node.inputs[1])) is None:
            return math.inf
        apart = attribute(node, "group", 1) * math.prod(attribute(node, "strides", ()))
        return float(shape[0] * math.prod(shape[2:]) / apart)
    if op(node) in ("Gemm", "MatMul"):
        return extent(node.inputs[0], 0 if attribute(node, "transA", 0) else -1) or math.inf
    return 0


def _widen(node: ir.Node) -> None:
    before = builder_before(node)
    wide = {
        x: before.op("Cast", x, to=ir.DataType.FLOAT) for x in operands(node) if x.dtype == _HALF
    }
    for slot, x in enumerate(node.inputs):
        if x in wide:
            node.replace_input_with(slot, wide[x])
    for value in (value for value in node.outputs if value.name and value.dtype == _HALF):
        name, value.name = value.name, f"{value.name}.float32"
        narrow = builder_after(value).op("Cast", None, name=name, like=value, to=_HALF)
        value.replace_all_uses_with(narrow, replace_graph_outputs=True)
        value.type = ir.TensorType(ir.DataType.FLOAT)
        cast = narrow.producer()
        assert cast is not None
        cast.replace_input_with(0, value)
