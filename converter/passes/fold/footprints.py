"""Adding up linear maps of one tensor: where each one's taps fall, and the kernel of their sum."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from normfold.converter.passes.fold.affine import Reals, Refusal
from normfold.runtime.graph.inference import Size


@dataclass(frozen=True)
class Window:
    """Along one axis, output i reads input i · stride + offset, for each of the offsets.

    `reach` is how far the padding goes past the end of the input.
    """

    offsets: range
    stride: int
    reach: int

    def outputs(self, size: Size) -> int:
        """How many there are or, for an unknown size, a number that is equal when they are."""
        slack = self.reach - self.offsets[-1] - 1
        return (size + slack) // self.stride + 1 if isinstance(size, int) else slack


POINT = Window(range(1), 1, 0)


@dataclass(frozen=True)
class Footprint:
    """A linear map without its numbers."""

    groups: int
    inputs: int
    outputs: int
    windows: tuple[Window, ...]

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
        """That of this map applied to the result of a 1×1 convolution, which may pad."""
        if first.outputs != self.inputs:
            raise Refusal("the branches differ in their channels")
        windows = []
        for own, point in zip(self.windows, first.windows, strict=True):
            start, taps = point.offsets.start, own.offsets
            offsets = range(taps.start + start, taps.stop + start, taps.step)
            windows.append(Window(offsets, own.stride, own.reach + point.reach))
        groups = math.gcd(self.groups, first.groups)
        return Footprint(groups, first.inputs, self.outputs, tuple(windows))

    def attributes(self) -> dict[str, Any]:
        """Those of the Conv that has it."""
        windows = self.windows
        return {
            "group": self.groups,
            "kernel_shape": self.taps,
            "strides": [w.stride for w in windows],
            "dilations": [w.offsets.step for w in windows],
            "pads": [-w.offsets.start for w in windows] + [w.reach for w in windows],
        }


def read_windows(node: ir.Node, kernel: Sequence[int], sizes: Sequence[Size]) -> tuple[Window, ...]:
    """Those of a Conv or a pool."""
    attributes, count = node.attributes, len(kernel)
    mode = attributes.get_string("auto_pad", "NOTSET")
    pads = attributes.get_ints("pads", ()) if mode == "NOTSET" else ()
    windows = []
    for axis, taps in enumerate(kernel):
        stride = attributes.get_ints("strides", [1] * count)[axis]
        dilation = attributes.get_ints("dilations", [1] * count)[axis]
        extent = (taps - 1) * dilation + 1
        before, after = (pads[axis], pads[count + axis]) if pads else (0, 0)
        if mode.startswith("SAME"):
            size = 1 if stride == 1 else sizes[axis]
            if not isinstance(size, int) or dilation > 1:
                raise Refusal("the padding depends on the input's size")
            total = max(0, extent - 1 - (size - 1) % stride)
            before = total // 2 if mode == "SAME_UPPER" else total - total // 2
            after = total - before
        if min(before, after) < 0 or min(stride, dilation) < 1:
            raise Refusal("the window is not valid")
        windows.append(Window(range(-before, extent - before, dilation), stride, after))
    return tuple(windows)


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
        windows.append(Window(range(first, max(taps) + 1, spacing), last.stride, last.reach))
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
