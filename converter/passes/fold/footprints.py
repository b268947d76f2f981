"""Adding up linear maps of one tensor: where each one's taps fall, and the kernel of their sum."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from normfold.converter.passes.fold.affine import Reals, Refusal
from normfold.runtime.graph.inference import Size
from normfold.runtime.graph.windows import read_window


@dataclass(frozen=True)
class Taps:
    """Along one axis, output i reads input i · stride + offset, for each of the offsets.

    `reach` is how far the padding goes past the end of the input.
    """

    offsets: range
    stride: int
    reach: int

    def outputs(self, size: Size) -> int:
        """The number of outputs; for an unknown size, a key that is equal where that number is."""
        slack = self.reach - self.offsets[-1] - 1
        return (size + slack) // self.stride + 1 if isinstance(size, int) else slack


POINT = Taps(range(1), 1, 0)


@dataclass(frozen=True)
class Footprint:
    """The geometry of a linear map: its groups, channels and taps, but not its weights."""

    groups: int
    inputs: int
    outputs: int
    windows: tuple[Taps, ...]

    @property
    def taps(self) -> list[int]:
        return [len(window.offsets) for window in self.windows]

    @property
    def cost(self) -> int:
        """Multiplications for each position of the output."""
        return self.outputs * self.inputs // self.groups * math.prod(self.taps)

    @property
    def pads(self) -> bool:
        return any(window.offsets.start or window.reach for window in self.windows)

    def zeros(self) -> Reals:
        """An empty kernel, as (group, output, input, *taps)."""
        groups = self.groups
        return np.zeros((groups, self.outputs // groups, self.inputs // groups, *self.taps))

    def after(self, first: "Footprint") -> "Footprint":
        """The footprint of a 1×1 convolution, which may pad, followed by this map."""
        if first.outputs != self.inputs:
            raise Refusal("the branches differ in their channels")
        windows = []
        for own, point in zip(self.windows, first.windows, strict=True):
            start, taps = point.offsets.start, own.offsets
            offsets = range(taps.start + start, taps.stop + start, taps.step)
            windows.append(Taps(offsets, own.stride, own.reach + point.reach))
        groups = math.gcd(self.groups, first.groups)
        return Footprint(groups, first.inputs, self.outputs, tuple(windows))

    def attributes(self) -> dict[str, Any]:
        """The attributes of a Conv with this footprint."""
        windows = self.windows
        return {
            "group": self.groups,
            "kernel_shape": self.taps,
            "strides": [w.stride for w in windows],
            "dilations": [w.offsets.step for w in windows],
            "pads": [-w.offsets.start for w in windows] + [w.reach for w in windows],
        }


def read_taps(
    node: ir.Node, sizes: Sequence[Size], kernel: Sequence[int] | None = None
) -> tuple[Taps, ...]:
    """The taps of a Conv or a pool along each spatial axis."""
    window = read_window(node, kernel)
    pads = window.padding(sizes)
    if pads is None or (window.is_same and max(window.dilations) > 1):
        raise Refusal("the padding depends on the input's size")
    if np.min(pads) < 0 or min(*window.strides, *window.dilations) < 1:
        raise Refusal("the window is not valid")
    axes = zip(pads, window.spans, window.dilations, window.strides, strict=True)
    return tuple(
        Taps(range(-before, span - before, dilation), stride, after)
        for (before, after), span, dilation, stride in axes
    )


def union(parts: Sequence[Footprint], sizes: Sequence[Size]) -> Footprint:
    """The smallest footprint that holds all the parts."""
    if len({(part.inputs, part.outputs, len(part.windows)) for part in parts}) > 1:
        raise Refusal("the branches differ in their channels")
    windows = []
    for size, along in zip(
        sizes, zip(*(part.windows for part in parts), strict=True), strict=False
    ):
        if len({(window.stride, window.outputs(size)) for window in along}) > 1:
            raise Refusal("the branches differ in size")
        taps = {offset for window in along for offset in window.offsets}
        first, last = min(taps), max(along, key=lambda window: window.offsets[-1])
        spacing = math.gcd(*(tap - first for tap in taps)) or 1
        windows.append(Taps(range(first, max(taps) + 1, spacing), last.stride, last.reach))
    groups = math.gcd(*(part.groups for part in parts))
    return Footprint(groups, parts[0].inputs, parts[0].outputs, tuple(windows))


def regrouped(kernel: Reals, part: Footprint, groups: int) -> Reals:
    """The same map with fewer groups."""
    whole = replace(part, groups=groups)
    add_kernel(total := whole.zeros(), whole, kernel, part)
    return total


def add_kernel(total: Reals, whole: Footprint, kernel: Reals, part: Footprint) -> None:
    """Add a part's kernel to the whole's. Both are (group, output, input, *taps)."""
    taps = []
    for inner, outer in zip(part.windows, whole.windows, strict=True):
        first, last = outer.offsets.index(inner.offsets[0]), outer.offsets.index(inner.offsets[-1])
        taps.append(slice(first, last + 1, max(1, inner.offsets.step // outer.offsets.step)))
    # Each of the whole's groups holds several of the part's, as blocks on its diagonal.
    blocks = part.groups // whole.groups
    outputs, inputs = kernel.shape[1:3]
    grid = total.reshape(whole.groups, blocks, outputs, blocks, inputs, *total.shape[3:])
    diagonal = np.einsum("gbobi...->gboi...", grid)
    diagonal[(..., *taps)] += kernel.reshape(whole.groups, blocks, *kernel.shape[1:])
