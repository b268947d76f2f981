"""Respelling nodes of opsets 7 to 19 in the canonical opset.

onnx's version converter (1.24) is not used. It silently changes what a shrinking Resize 10
computes; it refuses `spatial=0`, norms with five outputs, ImageScaler and `tf_half_pixel_for_nn`;
and it copies all weights, which takes 2.5 s on ResNet-50 and cannot be done beyond 2 GiB. Between
these opsets only the ops below changed in more than their accepted types and optional extras.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.graph.builder import Builder, Operand, builder_before
from normfold.runtime.graph.edits import set_inputs, supersede
from normfold.runtime.graph.ops import REDUCTIONS
from normfold.runtime.graph.values import (
    constant,
    fixed_shape,
    is_read,
    label,
    op,
    operand,
    operands,
    rank,
)

Upgrade = Callable[[ir.Node], None]


def _to_inputs(*names: str) -> Upgrade:
    """Attributes that became the next inputs: integers as int64, reals in the data's type."""

    def upgrade(node: ir.Node) -> None:
        b, inputs = builder_before(node), list(node.inputs)
        for name in names:
            if (attribute := node.attributes.pop(name, None)) is None:
                inputs.append(None)
                continue
            if attribute.type == ir.AttributeType.FLOAT:
                dtype = operands(node)[0].dtype or ir.DataType.FLOAT
                number = np.clip(attribute.value, float(dtype.min), float(dtype.max))
                array = np.array(number, dtype.numpy())
            else:
                array = np.array(attribute.value, np.int64, ndmin=1)
            inputs.append(b.constant(array, f"{label(node)}.{name}"))
        while inputs[-1] is None:
            inputs.pop()
        set_inputs(node, inputs)

    return upgrade


def _set(node: ir.Node, **attributes: int | str) -> None:
    for attribute in ir.convenience.convert_attributes(attributes):
        node.attributes.add(attribute)


def _per_position_norm(node: ir.Node) -> None:
    """`spatial=0` is an ordinary norm of the flattened sample."""
    node.attributes.pop("spatial", None)
    x, *parameters = node.inputs
    if (rank(parameters[0]) or 0) < 2:
        return  # MXNet wrote spatial=0 on ordinary norms.
    b = builder_before(node)
    flat = [b.op("Flatten", x), *(b.op("Reshape", vector, [-1]) for vector in parameters)]
    shape = [-1, *sample] if (sample := fixed_shape(parameters[0])) else b.op("Shape", x)
    _on_matrix(b, node, flat, shape)


def _on_matrix(b: Builder, node: ir.Node, inputs: list[ir.Value], shape: Operand) -> None:
    """Run the node's op on flattened inputs, and reshape the result."""
    outputs = [ir.val(f"{value.name}.flat") for value in node.outputs]
    b.node(node.op_type, inputs, outputs, node.name, **node.attributes)
    supersede(node.outputs[0], b.op("Reshape", outputs[0], shape))


def _training_norm(node: ir.Node) -> None:
    """Before opset 14, having more outputs than one is what asks for batch statistics."""
    if not any(value.name for value in node.outputs[1:]):
        node.resize_outputs(1)
        return
    if any(map(is_read, node.outputs[3:])):
        raise NormfoldError(
            f"Norm '{label(node)}' returns its saved batch statistics, which current ONNX "
            "cannot express. Export the model in inference mode."
        )
    node.resize_outputs(3)
    for index, value in enumerate(node.outputs):
        value.name = value.name or f"{label(node)}.running.{index}"
    _set(node, training_mode=1)


def _softmax(node: ir.Node) -> None:
    """Before opset 13 it works on all the axes from `axis` on, taken as one."""
    x, axis = node.inputs[0], node.attributes.get_int("axis", 1)
    assert x is not None
    if axis == -1 or (x.shape is not None and all(size == 1 for size in x.shape[axis:][1:])):
        _set(node, axis=axis)
        return
    _set(node, axis=-1)
    b = builder_before(node)
    _on_matrix(b, node, [b.op("Flatten", x, axis=axis)], b.op("Shape", x))


def _upsample(node: ir.Node) -> None:
    if (listed := node.attributes.pop("scales", None)) is not None:
        scales = builder_before(node).constant(np.array(listed.value, np.float32))
        set_inputs(node, [node.inputs[0], scales])
    node.op_type = "Resize"
    set_inputs(node, [node.inputs[0], None, node.inputs[1]])
    _set(node, coordinate_transformation_mode="asymmetric")
    if node.attributes.get_string("mode", "nearest") == "nearest":
        _set(node, nearest_mode="floor")
    else:
        _set(node, mode="linear")  # Early exporters wrote "bilinear".


def _resize_10(node: ir.Node) -> None:
    """Upsample, except that the nearest pixel is rounded up along an axis that shrinks."""
    _upsample(node)
    x, _, scales = node.inputs
    known = constant(scales)
    if "nearest_mode" not in node.attributes or (known is not None and (known >= 1).all()):
        return
    b, attributes = builder_before(node), dict[str, Any](node.attributes, nearest_mode="ceil")
    shrunk = b.op("Resize", x, None, b.op("Min", scales, 1.0), **attributes)
    set_inputs(node, [shrunk, None, b.op("Max", scales, 1.0)])


def _resize_11(node: ir.Node) -> None:
    """floor(u) is u − 1/2 rounded half up."""
    grid = node.attributes.get_string("coordinate_transformation_mode")
    if grid == "tf_half_pixel_for_nn" and node.attributes.get_string("nearest_mode") == "floor":
        _set(node, coordinate_transformation_mode="half_pixel", nearest_mode="round_prefer_ceil")


def _split(node: ir.Node) -> None:
    if operand(node, 1) is None:
        _set(node, num_outputs=len(node.outputs))


def _scatter(node: ir.Node) -> None:
    node.op_type = "ScatterElements"


def _dropout(node: ir.Node) -> None:
    node.attributes.pop("ratio", None)


def _roi_align(node: ir.Node) -> None:
    _set(node, coordinate_transformation_mode="output_half_pixel")


def _grid_sample(node: ir.Node) -> None:
    _set(node, mode=node.attributes.get_string("mode", "linear").removeprefix("bi"))


def _dft(node: ir.Node) -> None:
    axis = builder_before(node).constant(np.array(node.attributes.get_int("axis", 1), np.int64))
    node.attributes.pop("axis", None)
    set_inputs(node, [node.inputs[0], operand(node, 1), axis])


def _image_scaler(node: ir.Node) -> None:
    """An experimental op of early image models: scale * x + bias."""
    b, x, given = builder_before(node), operands(node)[0], node.attributes
    bias = np.array(given.get_floats("bias", [0.0]), (x.dtype or ir.DataType.FLOAT).numpy())
    scaled = b.op("Mul", x, given.get_float("scale", 1.0))
    node.attributes.clear()
    node.op_type = "Add"
    set_inputs(node, [scaled, b.constant(bias.reshape(-1, 1, 1))])


def _scan_8(node: ir.Node) -> None:
    raise NormfoldError(
        f"Node '{label(node)}' is a Scan of opset 8, which later opsets cannot express. "
        "Export the model with opset 9 or newer."
    )


UPGRADES: dict[str, list[tuple[int, Upgrade]]] = {
    # op: each opset that changed it, with the edit that a node from before it needs
    "BatchNormalization": [(14, _training_norm), (9, _per_position_norm)],
    "Clip": [(11, _to_inputs("min", "max"))],
    "DFT": [(20, _dft)],
    "Dropout": [(12, _dropout)],
    "GridSample": [(20, _grid_sample)],
    "Hardmax": [(13, _softmax)],
    "ImageScaler": [(10, _image_scaler)],
    "LogSoftmax": [(13, _softmax)],
    "Pad": [(11, _to_inputs("pads", "value"))],
    **{kind: [(18, _to_inputs("axes"))] for kind in REDUCTIONS - {"ReduceSum"}},
    "ReduceSum": [(13, _to_inputs("axes"))],
    "Resize": [(11, _resize_10), (20, _resize_11)],
    "RoiAlign": [(16, _roi_align)],
    "Scan": [(9, _scan_8)],
    "Scatter": [(20, _scatter)],
    "Slice": [(10, _to_inputs("starts", "ends", "axes"))],
    "Softmax": [(13, _softmax)],
    "Split": [(13, _to_inputs("split")), (18, _split)],
    "Squeeze": [(13, _to_inputs("axes"))],
    "TopK": [(10, _to_inputs("k"))],
    "Unsqueeze": [(13, _to_inputs("axes"))],
    "Upsample": [(20, _upsample)],
}


def upgrade(node: ir.Node, opset: int) -> None:
    """Respell a node of that opset. Nodes may be put before it, and it may be removed."""
    for changed_in, edit in UPGRADES.get(op(node) or "", ()):
        if opset < changed_in:
            edit(node)
