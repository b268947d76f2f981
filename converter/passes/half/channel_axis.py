"""Which axis of a tensor holds its channels."""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from normfold.runtime.base.types import Array
from normfold.runtime.graph.values import extent, rank


class ChannelAxis(NamedTuple):
    """The axis counts from the end, as broadcasting does, so that the rank need not be known."""

    axis: int
    size: int

    def spread(self, numbers: Array) -> Array:
        """One number a channel, shaped to broadcast against the tensor."""
        if (numbers == numbers[0]).all():
            return numbers[:1].reshape(())
        return numbers.reshape(-1, *[1] * (-self.axis - 1))

    def largest(self, operand: Array) -> Array:
        """The largest magnitude that each channel meets in a constant broadcast against it."""
        sizes = np.abs(operand, dtype=np.float64)
        if sizes.ndim >= -self.axis and sizes.shape[self.axis] == self.size:
            return np.asarray(np.moveaxis(sizes, self.axis, 0).reshape(self.size, -1).max(axis=1))
        return np.full(self.size, sizes.max(initial=0))


WHOLE = ChannelAxis(-1, 1)
"""A tensor whose channels are not told apart."""


def channels_on(axis: int, size: int | None) -> ChannelAxis:
    return ChannelAxis(axis, size) if size is not None and size > 1 else WHOLE


def usual_channels(value: ir.Value) -> ChannelAxis:
    """The second axis, for a tensor of which nothing else is known."""
    dimensions = rank(value) or 0
    return channels_on(1 - dimensions, extent(value, 1))
