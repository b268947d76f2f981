"""Respelling nodes of opsets 7 to 19 in the canonical opset.

onnx's version converter (1.24) is not used. It silently changes what a shrinking Resize 10
computes; it refuses `spatial=0`, norms with five outputs, ImageScaler and `tf_half_pixel_for_nn`;
and it copies all weights, which takes 2.5 s on ResNet-50 and cannot be done beyond 2 GiB. Between
these opsets only the ops below changed in more than their accepted types and optional extras.
"""

from collections.abc import Callable

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike

from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.graph.edits import insert, is_read, op, operand, set_inputs, supersede
from normfold.runtime.graph.values import add_constant, constant, label

OLDEST = 7

Upgrade = Callable[[ir.Node], None]


def _constant(node: ir.Node, role: str, data: ArrayLike, dtype: ir.DataType | None) -> ir.Value:
    assert node.graph is not None
    return add_constant(node.graph, f"{label(node)}.{role}", data, dtype)


def _to_inputs(*names: str) -> Upgrade:
    """Attributes that became the next inputs: integers as int64, reals in the data's type."""

    def upgrade(node: ir.Node) -> None:
        x, inputs = node.inputs[0], list(node.inputs)
        for name in names:
            if (attribute := node.attributes.pop(name, None)) is None:
                inputs.append(None)
            elif attribute.type == ir.AttributeType.FLOAT:
                assert x is not None
                dtype = x.dtype or ir.DataType.FLOAT
                number = np.clip(attribute.value, float(dtype.min), float(dtype.max))
                inputs.append(_constant(node, name, number, dtype))
            else:
                inputs.append(_constant(node, name, np.ravel(attribute.value), ir.DataType.INT64))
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
    gamma = parameters[0]
    if gamma is None or gamma.shape is None or len(gamma.shape) < 2:
        return  # MXNet wrote spatial=0 on ordinary norms.
    name, y, row = label(node), node.outputs[0], _constant(node, "row", [-1], ir.DataType.INT64)
    flat = [insert(node, "Flatten", [x], f"{name}.flat")]
    flat += [insert(node, "Reshape", [p, row], f"{name}.{i}") for i, p in enumerate(parameters)]
    if gamma.shape.is_static():
        shape = _constant(node, "shape", [-1, *gamma.shape.numpy()], ir.DataType.INT64)
    else:
        shape = insert(node, "Shape", [x], f"{name}.shape")
    _on_matrix(node, y, flat, shape)


def _on_matrix(node: ir.Node, y: ir.Value, inputs: list[ir.Value], shape: ir.Value) -> None:
    """Run the node's op on flattened inputs, and reshape the result."""
    name = label(node)
    outputs = [ir.val(f"{y.name}.flat"), *(ir.val(f"{v.name}.flat") for v in node.outputs[1:])]
    node.prepend(ir.node(node.op_type, inputs, node.attributes, outputs=outputs, name=node.name))
    supersede(y, insert(node, "Reshape", [outputs[0], shape], f"{name}.restored"))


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
    flat = insert(node, "Flatten", [x], f"{label(node)}.flat", {"axis": axis})
    _on_matrix(node, node.outputs[0], [flat], insert(node, "Shape", [x], f"{label(node)}.shape"))


def _upsample(node: ir.Node) -> None:
    if (listed := node.attributes.pop("scales", None)) is not None:
        set_inputs(
            node, [node.inputs[0], _constant(node, "scales", listed.value, ir.DataType.FLOAT)]
        )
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
    name, one = label(node), _constant(node, "one", 1, ir.DataType.FLOAT)
    down = insert(node, "Min", [scales, one], f"{name}.down")
    attributes = {**node.attributes, "nearest_mode": "ceil"}
    shrunk = insert(node, "Resize", [x, None, down], f"{name}.shrunk", attributes)
    set_inputs(node, [shrunk, None, insert(node, "Max", [scales, one], f"{name}.up")])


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
    axis = _constant(node, "axis", node.attributes.get_int("axis", 1), ir.DataType.INT64)
    node.attributes.pop("axis", None)
    set_inputs(node, [node.inputs[0], operand(node, 1), axis])


def _image_scaler(node: ir.Node) -> None:
    """An experimental op of early image models: scale * x + bias."""
    x, name = node.inputs[0], label(node)
    assert x is not None
    scale = _constant(node, "scale", node.attributes.get_float("scale", 1.0), x.dtype)
    bias = np.reshape(node.attributes.get_floats("bias", [0.0]), (-1, 1, 1))
    node.attributes.clear()
    node.op_type = "Add"
    scaled = insert(node, "Mul", [x, scale], f"{name}.scaled")
    set_inputs(node, [scaled, _constant(node, "bias", bias, x.dtype)])


def _scan_8(node: ir.Node) -> None:
    raise NormfoldError(
        f"Node '{label(node)}' is a Scan of opset 8, which later opsets cannot express. "
        "Export the model with opset 9 or newer."
    )


_REDUCTIONS = ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "SumSquare")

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
    **{f"Reduce{kind}": [(18, _to_inputs("axes"))] for kind in _REDUCTIONS},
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
