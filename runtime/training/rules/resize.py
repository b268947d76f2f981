"""The gradient of Resize.

In every mode Resize applies one matrix along each axis. Rather than restate its many coordinate
conventions, the rule reads each matrix off ONNX Runtime, by resizing an identity matrix.
"""

import numpy as np
import onnx_ir as ir

from normfold.runtime.base.types import Array
from normfold.runtime.engines.ort import exact_runner
from normfold.runtime.graph.builder import Builder
from normfold.runtime.graph.values import IR_VERSION, OPSET, attribute
from normfold.runtime.training.tape import Grads, Tape, no_rule, setting, shape

MAX_SIZE = 8192
"""The longest axis whose matrix is built."""


def resize(t: Tape, node: ir.Node, dy: ir.Value) -> Grads:
    sizes, have = shape(node.inputs[0]), shape(node.outputs[0])
    rank = len(sizes)
    axes = [axis % rank for axis in attribute(node, "axes", range(rank))]
    scales, region = setting(node, 2), [0.0] * len(axes) + [1.0] * len(axes)
    if attribute(node, "coordinate_transformation_mode", "") == "tf_crop_and_resize":
        region = setting(node, 1) or region
    if attribute(node, "keep_aspect_ratio_policy", "stretch") != "stretch" and scales is None:
        raise no_rule(node, "its keep_aspect_ratio_policy is not 'stretch'")

    for index, axis in enumerate(axes):
        scale = None if scales is None else scales[index]
        crop = region[index :: len(axes)]
        if have[axis] == sizes[axis] and scale in (None, 1) and crop == [0, 1]:
            continue
        if sizes[axis] > MAX_SIZE:
            raise no_rule(node, f"it resizes an axis longer than {MAX_SIZE}")
        order = [*range(axis), *range(axis + 1, rank), axis]
        matrix = _matrix(node, sizes[axis], have[axis], scale, crop)
        dy = t.transpose(t.op("MatMul", t.transpose(dy, order), matrix.T), np.argsort(order))
    return (dy,)


def _matrix(node: ir.Node, old: int, new: int, scale: float | None, crop: list[float]) -> Array:
    """Row i is the resized i-th unit vector."""
    skipped = ("axes", "extrapolation_value", "keep_aspect_ratio_policy")
    attributes = {name: a.value for name, a in node.attributes.items() if name not in skipped}
    x = ir.val("x", ir.DataType.FLOAT, [old, 1, 1, old])
    region = np.array([0, 0, 0, crop[0], 1, 1, 1, crop[1]], np.float32)
    scales = None if scale is None else np.array([1, 1, 1, scale], np.float32)
    graph = ir.Graph([x], [], nodes=[], opset_imports={"": OPSET}, name="probe")
    sizes = [old, 1, 1, new] if scale is None else None
    graph.outputs.append(Builder(graph).op("Resize", x, region, scales, sizes, **attributes))
    graph.outputs[0].dtype = ir.DataType.FLOAT
    run = exact_runner(ir.Model(graph, ir_version=IR_VERSION))
    (rows,) = run({"x": np.eye(old, dtype=np.float32)[:, None, None]}).values()
    return rows.reshape(old, new)
