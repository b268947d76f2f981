"""One norm and its neuron as a model, which the converter can write in any format."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.graph.builder import Builder
from normfold.runtime.graph.interface import format_shape
from normfold.runtime.graph.neurons import Neuron
from normfold.runtime.graph.values import IR_VERSION, OPSET
from normfold.runtime.layer.layer import BatchNorm
from normfold.runtime.layer.weights import BatchNormWeights


def layer_model(layer: BatchNorm, shape: Sequence[int | str | None] | None = None) -> ir.Model:
    """What calling the layer computes. Without a shape it takes 2-D images of any size."""
    return norm_model(layer.current_weights(), layer.neuron, shape, layer.axis)


def norm_model(
    weights: BatchNormWeights,
    neuron: Neuron | None,
    shape: Sequence[int | str | None] | None,
    axis: int = 1,
) -> ir.Model:
    """A float32 model from `x` to `y`. A size that is a name or None is dynamic."""
    neuron, channels = neuron or Neuron(), weights.channels
    sizes = _checked_shape(shape, axis, channels)
    if (slopes := np.size(neuron.coefficients()[0])) not in (1, channels):
        raise NormfoldError(f"PReLU has {slopes} slopes for {channels} channels.")
    axis, name = axis % len(sizes), weights.label or "norm"
    y = x = ir.val("x", ir.DataType.FLOAT, sizes)
    graph = ir.Graph([x], [], nodes=[], opset_imports={"": OPSET}, name=name)
    build = Builder(graph, name, taken=("x", "y"), inferring=True)

    # ONNX wants a batch axis and then the channels.
    unbatched = axis == 0
    order = [0, axis, *(index for index in range(1, len(sizes)) if index != axis)]
    if unbatched:
        y = build.op("Unsqueeze", y, [0])
    elif axis != 1:
        y = build.op("Transpose", y, perm=order)

    arrays = {
        "gamma": weights.gamma if weights.affine else np.ones(channels),
        "beta": weights.beta if weights.affine else np.zeros(channels),
        "mean": weights.mean,
        "variance": weights.variance,
    }
    for role, array in arrays.items():
        if abs(array).max() > np.finfo(np.float32).max:
            raise NormfoldError(f"Cannot export '{name}': its {role} does not fit float32.")
    constants = [build.constant(v.astype(np.float32), f"{name}.{k}") for k, v in arrays.items()]
    normalised = ir.Value(name=build.unique(f"{name}.out"))
    build.node("BatchNormalization", [y, *constants], [normalised], name, epsilon=weights.epsilon)
    y = neuron.to_onnx(build, normalised)

    if unbatched:
        y = build.op("Squeeze", y, [0], like=x)
    elif axis != 1:
        y = build.op("Transpose", y, like=x, perm=np.argsort(order).tolist())
    y.name = "y"
    graph.outputs.append(y)
    return ir.Model(graph, ir_version=IR_VERSION, producer_name="normfold")


def _checked_shape(
    shape: Sequence[int | str | None] | None, axis: int, channels: int
) -> list[int | str | None]:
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
