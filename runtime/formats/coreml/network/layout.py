"""Readings of the layers that move, pick or make elements."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from normfold.runtime.base.types import Array
from normfold.runtime.formats.coreml.builder import Unreadable, fixed, positive, rank, sizes
from normfold.runtime.formats.coreml.features import enum_name
from normfold.runtime.formats.coreml.mil import indexing, layout, resizing
from normfold.runtime.formats.coreml.mil.table import READINGS
from normfold.runtime.formats.coreml.network.arithmetic import LayerReading
from normfold.runtime.formats.coreml.network.blobs import Net
from normfold.runtime.formats.coreml.network.trained import borders
from normfold.runtime.graph.builder import Tensor

_SAMPLING = {
    "STRICT_ALIGN_ENDPOINTS_MODE": "STRICT_ALIGN_CORNERS",
    "ALIGN_ENDPOINTS_MODE": "ALIGN_CORNERS",
    "UPSAMPLE_MODE": "DEFAULT",
    "ROI_ALIGN_MODE": "OFFSET_CORNERS",
}


def _number(value: float) -> Array:
    return np.array(value, np.float32)


# Layers of the legacy set, which speak of sequence, channel, height and width.


def flatten(net: Net, p: Any, x: Tensor) -> Tensor:
    b = net.b

    def flat(x: Tensor) -> Tensor:
        last = enum_name(p, "mode") == "CHANNEL_LAST" and sizes(x)[2:] != (1, 1)
        return b.op("Flatten", b.transpose(x, [0, 2, 3, 1]) if last else x)

    if net.legacy and rank(x) < 5:
        return x if net.is_flat(x) else flat(x)
    return net.on_images(x, lambda x: b.unsqueeze(flat(x), [2, 3]))


def reshape(net: Net, p: Any, x: Tensor) -> Tensor:
    b, last = net.b, enum_name(p, "mode") == "CHANNEL_LAST"
    x, wanted = net.lift(x), list(p.targetShape)
    own = sizes(x)[-3:] + (sizes(x)[:1] if rank(x) == 5 and len(wanted) == 4 else ())
    if 0 in wanted:
        raise Unreadable("with a size of 0")
    if None not in own:
        count = math.prod(fixed(own))
        wanted = [count // -math.prod(wanted) if size == -1 else size for size in wanted]
        if math.prod(wanted) != count:
            raise ValueError(f"it reshapes {count} values to {list(p.targetShape)}")
    *steps, channels, height, width = wanted
    target = [height, width, channels] if last else [channels, height, width]

    def reshaped(x: Tensor, front: list[int]) -> Tensor:
        x = b.transpose(x, [*range(rank(x) - 3), -2, -1, -3]) if last else x
        y = b.reshape(x, front + target)
        return b.transpose(y, [*range(rank(y) - 3), -1, -3, -2]) if last else y

    if not steps or steps == [sizes(x)[0] if rank(x) == 5 else 1]:
        if net.legacy and rank(x) == 4 and not last and (height, width) == (1, 1):
            return b.reshape(x, [0, channels])
        return net.on_images(x, lambda x: reshaped(x, [0]))
    batch_first = b.transpose(net.lift(x, 5), [1, 0, 2, 3, 4])
    return b.transpose(reshaped(batch_first, [0, *steps]), [1, 0, 2, 3, 4])


def permute(net: Net, p: Any, x: Tensor) -> Tensor:
    """The order is of sequence, channel, height and width; the batch stays where it is."""
    first, *rest = [[0, 2, 3, 4][axis] for axis in p.axis or range(4)]
    x = net.lift(x)
    if first == 0 and rank(x) == 4:
        return net.b.transpose(x, [0, *(axis - 1 for axis in rest)])
    return net.b.transpose(net.lift(x, 5), [first, 1, *rest])


def concat(net: Net, p: Any, *inputs: Tensor) -> Tensor:
    b = net.b
    blobs = [net.lift(x, 5) for x in inputs] if p.sequenceConcat else net.alike(inputs)
    batch_axis = int(rank(blobs[0]) == 5)
    batched = next((x for x in blobs if sizes(x)[batch_axis] is None), None)
    if net.legacy and batched is not None:  # A constant is the same for every sample.
        ones = [1] * (rank(batched) - batch_axis - 1)
        spread = b.join(b.shape(batched, batch_axis, batch_axis + 1), ones)
        blobs = [x if sizes(x)[batch_axis] is None else _expanded(net, x, spread) for x in blobs]
    return layout.concat(b, blobs, -5 if p.sequenceConcat else net.channel_axis(blobs[0]))


def _expanded(net: Net, x: Tensor, spread: Tensor) -> Tensor:
    y, shape = net.b.op("Expand", x, spread), list(sizes(x))
    shape[int(rank(x) == 5)] = None
    y.shape = ir.Shape(shape)
    return y


def split(net: Net, p: Any, x: Tensor) -> Sequence[Tensor]:
    return layout.split(net.b, x, net.channel_axis(x), p.nOutputs)


def sequence_repeat(net: Net, p: Any, x: Tensor) -> Tensor:
    return net.b.op("Tile", net.lift(x, 5), [p.nRepetitions or 1, 1, 1, 1, 1])


def slice_axis(net: Net, p: Any, x: Tensor) -> Tensor:
    axis = {"CHANNEL_AXIS": -3, "HEIGHT_AXIS": -2, "WIDTH_AXIS": -1}[enum_name(p, "axis")]
    x = net.lift(x)
    bounds = [p.startIndex], [p.endIndex], [positive(axis, rank(x))], [p.stride]
    return net.b.op("Slice", x, *bounds)


def crop(net: Net, p: Any, x: Tensor, like: Tensor | None = None) -> Tensor:
    b, x = net.b, net.lift(x)
    if like is None:
        amounts = borders(p.cropAmounts)
        return layout.crop(b, x, amounts[:2], amounts[2:])
    front = [0] * (rank(x) - 2)
    size = b.join([-1] * len(front), b.shape(net.lift(like), -2))
    return indexing.slice_by_size(b, x, np.array(front + list(p.offset)), size)


def padding(net: Net, p: Any, x: Tensor) -> Tensor:
    modes = {"constant": "constant", "reflection": "reflect", "replication": "replicate"}
    amounts, mode = np.array(borders(p.paddingAmounts)), modes[p.WhichOneof("PaddingType")]
    return layout.pad(net.b, net.lift(x), amounts, mode, p.constant.value)


def reorganize(net: Net, p: Any, x: Tensor) -> Tensor:
    reading = getattr(layout, enum_name(p, "mode").lower())
    return net.on_images(x, lambda x: reading(net.b, x, p.blockSize))


def upsample(net: Net, p: Any, x: Tensor) -> Tensor:
    b, grid = net.b, enum_name(p, "linearUpsampleMode")
    factors = list(p.fractionalScalingFactor or p.scalingFactor) or [1, 1]
    if enum_name(p, "mode") == "NN":
        return net.on_images(x, lambda x: resizing.upsample_nearest_neighbor(b, x, *factors))
    height, width = factors
    options = height, width, grid == "ALIGN_CORNERS_TRUE", grid == "ALIGN_CORNERS_FALSE"
    return net.on_images(x, lambda x: resizing.upsample_bilinear(b, x, *options))


def resize_bilinear(net: Net, p: Any, x: Tensor) -> Tensor:
    height, width = p.targetSize or (1, 1)
    mode = _SAMPLING[enum_name(p.mode, "samplingMethod")]
    return net.on_images(x, lambda x: resizing.resize_bilinear(net.b, x, height, width, mode))


# Layers for blobs of any rank.


def reshape_static(net: Net, p: Any, x: Tensor) -> Tensor:
    return net.b.reshape(x, list(p.targetShape))


def reshape_like(net: Net, p: Any, x: Tensor, like: Tensor) -> Tensor:
    return net.reshape(x, net.b.shape(like), sizes(like))


def squeeze(net: Net, p: Any, x: Tensor) -> Tensor:
    if p.squeezeAll:
        return layout.squeeze(net.b, x)
    return net.b.squeeze(x, [axis for axis in p.axes if sizes(x)[axis] in (1, None)])


def broadcast(net: Net, p: Any, x: Tensor, shape: Tensor | None = None) -> Tensor:
    target = list(p.targetShape) if shape is None else net.b.cast(shape, np.int64)
    return net.b.op("Expand", x, target)


def broadcast_like(net: Net, p: Any, x: Tensor, like: Tensor) -> Tensor:
    return broadcast(net, p, x, net.b.shape(like))


def fill(net: Net, p: Any, shape: Tensor | None = None) -> Tensor:
    return layout.fill(net.b, np.array(p.targetShape) if shape is None else shape, _number(p.value))


def fill_like(net: Net, p: Any, like: Tensor) -> Tensor:
    return layout.fill_like(net.b, like, _number(p.value))


def number_range(net: Net, p: Any, *given: Tensor) -> Tensor:
    """The inputs, if any, give the end, the start and the step."""
    stored = [getattr(p, name, 0) for name in ("endValue", "startValue", "stepSizeValue")]
    numbers: list[Any] = [*given, *map(_number, stored[len(given) :])]
    end, start, step = numbers
    return layout.range_1d(net.b, start, end, step)


def concat_nd(net: Net, p: Any, *blobs: Tensor) -> Tensor:
    return layout.concat(net.b, list(blobs), p.axis, p.interleave)


def stack(net: Net, p: Any, *blobs: Tensor) -> Tensor:
    return layout.stack(net.b, list(blobs), p.axis)


def split_nd(net: Net, p: Any, x: Tensor) -> Sequence[Tensor]:
    """An axis that does not divide evenly gives its first parts one element more."""
    parts, size = np.array(p.splitSizes) if p.splitSizes else None, sizes(x)[p.axis]
    if parts is None and size is not None and p.numSplits <= size:
        parts = size // p.numSplits + (np.arange(p.numSplits) < size % p.numSplits)
    return layout.split(net.b, x, p.axis, p.numSplits, parts)


def tile(net: Net, p: Any, x: Tensor, reps: Tensor | None = None) -> Tensor:
    reps = np.array(p.reps) if reps is None else reps
    (count,) = fixed(sizes(reps))
    x = net.b.unsqueeze(x, list(range(count - rank(x))))
    return layout.tile(net.b, x, net.b.join([1] * (rank(x) - count), reps))


def reverse(net: Net, p: Any, x: Tensor) -> Tensor:
    return layout.reverse(net.b, x, np.flatnonzero(list(p.reverseDim)).tolist())


def constant_pad(net: Net, p: Any, x: Tensor, amounts: Tensor | None = None) -> Tensor:
    amounts = np.array(p.padAmounts, np.int64) if amounts is None else amounts
    if p.padToGivenOutputSizeMode:  # An amount that is not 0 is the size to reach.
        if not isinstance(amounts, np.ndarray):
            raise Unreadable("with computed output sizes")
        amounts = np.maximum(amounts - np.repeat(fixed(sizes(x)), 2), 0)
    return layout.pad(net.b, x, amounts, "constant", p.value)


def slice_static(net: Net, p: Any, x: Tensor) -> Tensor:
    return slice_dynamic(net, p, x, np.array(p.beginIds))


def slice_dynamic(net: Net, p: Any, x: Tensor, begin: Tensor, *given: Tensor) -> Tensor:
    """Further inputs stand in for the end, the strides and the three masks, in that order.

    coremltools stores five of each, whatever the rank.
    """
    end, *others = given or [np.array(p.endIds[: rank(x)])]
    stored = [p.strides, p.beginMasks, p.endMasks, p.squeezeMasks]
    if not all(isinstance(tensor, np.ndarray) for tensor in others):
        raise Unreadable("with computed strides or masks")
    lists = [[int(n) for n in np.asarray(v)[: rank(x)]] for v in [*others, *stored[len(others) :]]]
    return indexing.slice_by_index(net.b, x, begin, end, *lists)


def slice_by_size(net: Net, p: Any, x: Tensor, begin: Tensor) -> Tensor:
    start = net.b.cast(net.b.reshape(begin, []), np.int64)
    picked = net.b.op("Add", net.b.op("Range", np.zeros((), np.int64), p.size, 1), start)
    return net.b.op("Gather", x, picked, axis=positive(p.axis, rank(x)))


def scatter(mil_op: str) -> LayerReading:
    def reading(net: Net, p: Any, *inputs: Tensor) -> Any:
        mode = enum_name(p, "mode").removeprefix("SCATTER_").lower()
        axis = {"axis": p.axis} if hasattr(p, "axis") else {}
        return READINGS[mil_op](net.b, *inputs, mode=mode, **axis)

    return reading


def top_k(net: Net, p: Any, x: Tensor, count: Tensor | None = None) -> Sequence[Tensor]:
    count = np.array(p.K) if count is None else count
    return [net.b.cast(y, np.float32) for y in indexing.topk(net.b, x, count, p.axis, p.useBottomK)]


def arg_sort(net: Net, p: Any, x: Tensor) -> Tensor:
    return net.b.cast(indexing.argsort(net.b, x, p.axis, not p.descending), np.float32)


def one_hot(net: Net, p: Any, x: Tensor, size: Tensor | None = None) -> Tensor:
    size = np.array(p.oneHotVectorSize) if size is None else size
    return indexing.one_hot(net.b, x, size, p.axis, _number(p.onValue), _number(p.offValue))


def triangle(*, upper: bool) -> LayerReading:
    return lambda net, p, x: net.b.op("Trilu", x, np.array(p.k, np.int64), upper=int(upper))
