"""One norm and its neuron as a model, which the converter can write in any format."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.graph.interface import format_shape
from normfold.runtime.graph.neurons import Neuron
from normfold.runtime.graph.values import IR_VERSION, OPSET, add_constant
from normfold.runtime.layer.layer import BatchNorm
from normfold.runtime.layer.weights import BatchNormWeights

Shape = Sequence[int | str | None]


def layer_model(layer: BatchNorm, shape: Shape | None = None) -> ir.Model:
    """What calling the layer computes. Without a shape it takes 2-D images of any size."""
    return norm_model(layer.current_weights(), layer.neuron, shape, layer.axis)


def norm_model(
    weights: BatchNormWeights, neuron: Neuron | None, shape: Shape | None, axis: int = 1
) -> ir.Model:
    """A float32 model from `x` to `y`. A size that is a name or None is dynamic."""
    neuron, channels = neuron or Neuron(), weights.channels
    sizes = _checked_shape(shape, axis, channels)
    if (slopes := np.size(neuron.coefficients()[0])) not in (1, channels):
        raise NormfoldError(f"PReLU has {slopes} slopes for {channels} channels.")
    axis, name = axis % len(sizes), weights.label or "norm"
    y = x = ir.val("x", ir.DataType.FLOAT, sizes)
    graph = ir.Graph([x], [], nodes=[], opset_imports={"": OPSET}, name=name)

    def append(op: str, inputs: list[ir.Value], result: Shape, **attributes: object) -> ir.Value:
        node_name = name if op == "BatchNormalization" else f"{name}.{op}.{len(graph)}"
        value = ir.val(f"{node_name}.out", ir.DataType.FLOAT, list(result))
        graph.append(ir.node(op, inputs, attributes, outputs=[value], name=node_name))  # type: ignore[arg-type]
        return value

    # ONNX wants a batch axis and then the channels.
    unbatched = axis == 0
    order = [0, axis, *(index for index in range(1, len(sizes)) if index != axis)]
    if unbatched:
        first = add_constant(graph, f"{name}.batch_axis", [0], ir.DataType.INT64)
        y = append("Unsqueeze", [y, first], [1, *sizes])
    elif axis != 1:
        y = append("Transpose", [y], [sizes[index] for index in order], perm=order)

    arrays = {
        "gamma": weights.gamma if weights.affine else np.ones(channels),
        "beta": weights.beta if weights.affine else np.zeros(channels),
        "mean": weights.mean,
        "variance": weights.variance,
    }
    for role, array in arrays.items():
        if abs(array).max() > np.finfo(np.float32).max:
            raise NormfoldError(f"Cannot export '{name}': its {role} does not fit float32.")
    constants = [
        add_constant(graph, f"{name}.{k}", v, ir.DataType.FLOAT) for k, v in arrays.items()
    ]
    inner = [1, *sizes] if unbatched else [sizes[index] for index in order]
    y = append("BatchNormalization", [y, *constants], inner, epsilon=weights.epsilon)
    nodes, y = neuron.to_onnx(graph, y, f"{name}.{neuron.name}")
    graph.extend(nodes)

    if unbatched:
        y = append("Squeeze", [y, first], sizes)
    elif axis != 1:
        y = append("Transpose", [y], sizes, perm=np.argsort(order).tolist())
    y.name = "y"
    graph.outputs.append(y)
    return ir.Model(graph, ir_version=IR_VERSION, producer_name="normfold")


def _checked_shape(shape: Shape | None, axis: int, channels: int) -> list[int | str | None]:
    if shape is None:
        sizes: list[int | str | None] = ["height", "width"]
        if axis != 0:
            sizes.insert(0, "batch")
        if -len(sizes) - 1 <= axis <= len(sizes):
            sizes.insert(axis % (len(sizes) + 1), channels)
    else:
        sizes = [size if isinstance(size, str | None) else int(size) for size in shape]
    if not -len(sizes) <= axis < len(sizes) or sizes[axis] != channels:
        raise NormfoldError(
            f"The norm has {channels} channels on axis {axis}, "
            f"which the shape {format_shape(sizes)} does not. Give a shape that has."
        )
    if any(isinstance(size, int) and size < 1 for size in sizes):
        raise NormfoldError(f"Every size in the shape {format_shape(sizes)} must be at least 1.")
    return sizes
