"""Readings of the layers that hold weights or slide a window."""

import math
from typing import Any

import numpy as np

from normfold.runtime.base.types import Array
from normfold.runtime.formats.coreml.builder import Unreadable, choose, fixed, rank, sizes
from normfold.runtime.formats.coreml.features import enum_name
from normfold.runtime.formats.coreml.mil import elementwise, norms, products, windows
from normfold.runtime.formats.coreml.network.blobs import Net
from normfold.runtime.formats.coreml.network.weights import weights
from normfold.runtime.graph.builder import Tensor

_AXES_3D = ("Depth", "Height", "Width")
_SIDES_3D = ("Front", "Back", "Top", "Bottom", "Left", "Right")


def borders(amounts: Any) -> list[int]:
    """Top, bottom, left, right."""
    pairs = [(edge.startEdgeSize, edge.endEdgeSize) for edge in amounts.borderAmounts]
    return [size for pair in pairs for size in pair] or [0] * 4


def _padding(p: Any) -> dict[str, Any]:
    if not p.HasField("same"):
        return {"pad_type": "custom", "pad": borders(p.valid.paddingAmounts)}
    kinds = {"BOTTOM_RIGHT_HEAVY": "same", "TOP_LEFT_HEAVY": "same_lower"}
    return {"pad_type": kinds[enum_name(p.same, "asymmetryMode")]}


def _padding_3d(p: Any) -> dict[str, Any]:
    pad = [getattr(p, f"customPadding{side}") for side in _SIDES_3D]
    return {"pad_type": enum_name(p, "paddingType").lower(), "pad": pad}


def _triple(p: Any, prefix: str) -> list[int]:
    return [getattr(p, prefix + axis) for axis in _AXES_3D]


def _bias(p: Any, count: int) -> Array | None:
    return weights(p.bias, [count]) if p.hasBias else None


def convolution(net: Net, p: Any, x: Tensor, computed: Tensor | None = None) -> Tensor:
    """A second input gives the weights."""
    groups, kernel = p.nGroups or 1, list(p.kernelSize) or [3, 3]
    options: dict[str, Any] = _padding(p) | {
        "bias": _bias(p, p.outputChannels),
        "strides": list(p.stride),
        "dilations": list(p.dilationFactor),
        "groups": groups,
    }
    if p.isDeconvolution:
        if computed is not None:
            raise Unreadable("transposed, with computed weights")
        stored = weights(p.weights, [p.kernelChannels, p.outputChannels // groups, *kernel], 1)
        options["output_shape"] = list(p.outputShape)
        return net.on_images(x, lambda x: windows.conv_transpose(net.b, x, stored, **options))
    shape = [p.outputChannels, p.kernelChannels, *kernel]
    weight = weights(p.weights, shape) if computed is None else net.b.reshape(computed, shape)
    return net.on_images(x, lambda x: windows.conv(net.b, x, weight, **options))


def convolution_3d(net: Net, p: Any, x: Tensor) -> Tensor:
    groups, kernel = p.nGroups or 1, _triple(p, "kernel")
    options: dict[str, Any] = _padding_3d(p) | {
        "bias": _bias(p, p.outputChannels),
        "strides": _triple(p, "stride"),
        "dilations": _triple(p, "dilation"),
        "groups": groups,
    }
    if p.isDeconvolution:
        weight = weights(p.weights, [p.inputChannels, p.outputChannels // groups, *kernel], 1)
        return windows.conv_transpose(net.b, x, weight, output_shape=list(p.outputShape), **options)
    weight = weights(p.weights, [p.outputChannels, p.inputChannels // groups, *kernel])
    return windows.conv(net.b, x, weight, **options)


def pooling(net: Net, p: Any, x: Tensor) -> Tensor:
    kind = enum_name(p, "type")
    if p.globalPooling:
        op_type = {"MAX": "GlobalMaxPool", "AVERAGE": "GlobalAveragePool", "L2": "GlobalLpPool"}
        return net.on_images(x, lambda x: net.b.op(op_type[kind], x))
    options: dict[str, Any] = _padding(p) | {
        "kernel_sizes": list(p.kernelSize) or [3, 3],
        "strides": list(p.stride),
    }
    if p.HasField("includeLastPixel"):
        height, width = p.includeLastPixel.paddingAmounts or (0, 0)
        options |= {"pad": [height, height, width, width], "ceil_mode": True}
    return net.on_images(x, lambda x: _pool(net, x, kind, p.avgPoolExcludePadding, options))


def pooling_3d(net: Net, p: Any, x: Tensor) -> Tensor:
    window = {"kernel_sizes": _triple(p, "kernel"), "strides": _triple(p, "stride")}
    return _pool(net, x, enum_name(p, "type"), p.countExcludePadding, _padding_3d(p) | window)


def _pool(net: Net, x: Tensor, kind: str, exclude: bool, options: dict[str, Any]) -> Tensor:
    if kind == "AVERAGE":
        return windows.avg_pool(net.b, x, exclude_padding_from_average=exclude, **options)
    return (windows.max_pool if kind == "MAX" else windows.l2_pool)(net.b, x, **options)


def global_pooling_3d(net: Net, p: Any, x: Tensor) -> Tensor:
    op_types = {"MAX": "GlobalMaxPool", "AVERAGE": "GlobalAveragePool"}
    return net.b.op(choose(op_types, enum_name(p, "type"), "type"), x)


def inner_product(net: Net, p: Any, x: Tensor) -> Tensor:
    """From rank 4 on, the last three axes together are the vector."""
    if p.int8DynamicQuantize:
        raise Unreadable("with int8DynamicQuantize")
    b, weight = net.b, weights(p.weights, [p.outputChannels, p.inputChannels])
    bias = _bias(p, p.outputChannels)

    def flat(x: Tensor) -> Tensor:
        return products.linear(b, b.op("Flatten", x), weight, bias)

    if rank(x) < 4:
        return products.linear(b, x, weight, bias)
    if net.legacy and rank(x) == 4:
        return flat(x)
    return net.on_images(x, lambda x: b.unsqueeze(flat(x), [2, 3]))


def batched_matmul(net: Net, p: Any, x: Tensor, y: Tensor | None = None) -> Tensor:
    if p.int8DynamicQuantize:
        raise Unreadable("with int8DynamicQuantize")
    b = net.b
    if y is not None:
        x = b.unsqueeze(x, [0]) if rank(x) == 1 else x
        y = b.unsqueeze(y, [1]) if rank(y) == 1 else y
        return products.matmul(b, x, y, p.transposeA, p.transposeB)
    weight = weights(p.weights, [p.weightMatrixSecondDimension, p.weightMatrixFirstDimension])
    return products.linear(b, x, weight, _bias(p, p.weightMatrixSecondDimension))


def embedding(net: Net, p: Any, x: Tensor) -> Tensor:
    """The last three axes, all of size 1, become the vector and two axes of size 1."""
    rows = net.b.squeeze(net.lift(x), [-3, -2, -1])
    y = _looked_up(net, p, rows, p.outputChannels, p.inputDim)
    return y if net.is_flat(y) else net.b.unsqueeze(y, [-2, -1])


def embedding_nd(net: Net, p: Any, x: Tensor) -> Tensor:
    return _looked_up(net, p, net.b.squeeze(x, [-1]), p.embeddingSize, p.vocabSize)


def _looked_up(net: Net, p: Any, rows: Tensor, width: int, count: int) -> Tensor:
    table, bias = weights(p.weights, [width, count]).T, _bias(p, width)
    return net.b.op("Gather", table if bias is None else table + bias, net.b.cast(rows, np.int64))


def batchnorm(net: Net, p: Any, x: Tensor) -> Tensor:
    b, epsilon = net.b, p.epsilon or 1e-5
    gamma, beta = weights(p.gamma, [p.channels]), weights(p.beta, [p.channels])
    if p.computeMeanVar and p.instanceNormalization:
        return net.on_images(x, lambda x: norms.instance_norm(b, x, gamma, beta, epsilon))

    def normalise(x: Tensor) -> Tensor:
        if not p.computeMeanVar:
            mean, variance = weights(p.mean, [p.channels]), weights(p.variance, [p.channels])
            return norms.batch_norm(b, x, mean, variance, gamma, beta, epsilon)
        if sizes(x)[1] not in (None, p.channels):
            raise ValueError(f"it has {p.channels} channels but its input has {sizes(x)[1]}")
        operands = x, gamma, beta, np.zeros_like(gamma), np.ones_like(gamma)
        return b.ops("BatchNormalization", 3, *operands, epsilon=epsilon, training_mode=1)[0]

    return normalise(x) if net.is_flat(x) else net.on_images(x, normalise)


def layer_normalization(net: Net, p: Any, x: Tensor) -> Tensor:
    shape = list(p.normalizedShape)
    gamma, beta = weights(p.gamma, shape), weights(p.beta, shape)
    return norms.layer_norm(net.b, x, list(range(-len(shape), 0)), gamma, beta, p.eps)


def scale(net: Net, p: Any, x: Tensor) -> Tensor:
    y = _apply_stored(net, "Mul", x, p.scale, list(p.shapeScale))
    return _apply_stored(net, "Add", y, p.bias, list(p.shapeBias)) if p.hasBias else y


def bias(net: Net, p: Any, x: Tensor) -> Tensor:
    return _apply_stored(net, "Add", x, p.bias, list(p.shape))


def _apply_stored(net: Net, op_type: str, x: Tensor, stored: Any, shape: list[int]) -> Tensor:
    """The shape is [1], [C], [1, H, W] or [C, H, W]."""
    values = weights(stored, [math.prod(shape)])
    if shape[1:] in ([], [1, 1]):
        return net.b.op(op_type, x, elementwise.per_channel(net.b, values, x, net.channel_axis(x)))
    return net.b.op(op_type, net.lift(x), values.reshape(shape))


def load_constant(net: Net, p: Any) -> Tensor:
    channels, height, width = fixed(p.shape)
    return weights(p.data, [channels * height * width]).reshape(1, 1, channels, height, width)


def load_constant_nd(net: Net, p: Any) -> Tensor:
    return weights(p.data, [math.prod(p.shape)]).reshape(list(p.shape))
