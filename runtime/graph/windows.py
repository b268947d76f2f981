"""The geometry of a sliding window, which convolutions and pools share."""

from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

Pads = list[tuple[int, int]]
"""The padding before and after each spatial axis."""


@dataclass(frozen=True)
class Window:
    """Each list has one entry for each spatial axis. `pads` are zeros under any `auto_pad`."""

    kernel: list[int]
    strides: list[int]
    dilations: list[int]
    auto_pad: str
    pads: Pads
    ceil_mode: bool = False

    @property
    def spans(self) -> list[int]:
        """How many inputs a window stretches over, from its first tap to its last."""
        return [(k - 1) * d + 1 for k, d in zip(self.kernel, self.dilations, strict=True)]

    @property
    def is_same(self) -> bool:
        return self.auto_pad.startswith("SAME")

    @property
    def may_pad(self) -> bool:
        """Whether a window can reach outside the input, for some size of input."""
        if self.is_same:
            return any(taps > 1 for taps in self.kernel)
        return self.ceil_mode or any(map(any, self.pads))

    def halves(self, total: int) -> tuple[int, int]:
        """Split the padding of an axis as SAME does: an odd one goes last only for SAME_UPPER."""
        before = total // 2 if self.auto_pad == "SAME_UPPER" else total - total // 2
        return before, total - before

    def padding(self, sizes: Sequence[object]) -> Pads | None:
        """The padding for these spatial sizes; None if it depends on one that is no integer."""
        if not self.is_same:
            return self.pads
        pads = []
        for size, span, stride in zip(sizes, self.spans, self.strides, strict=True):
            if not isinstance(size, int) and stride > 1:
                return None
            rest = size % stride if isinstance(size, int) else 0
            pads.append(self.halves(max(0, span - (rest or stride))))
        return pads

    def overhang(self, sizes: Sequence[object]) -> list[int]:
        """The further padding at each end with which rounding down does what `ceil_mode` asks."""
        if not self.ceil_mode or self.is_same:
            return [0] * len(self.kernel)
        result = []
        for size, span, stride, pad in zip(sizes, self.spans, self.strides, self.pads, strict=True):
            more = max(0, min(stride - 1, span - 1 - pad[1]))  # No window starts past the input.
            if isinstance(size, int):
                more = max(0, more - (size + sum(pad) + more - span) % stride)
            result.append(more)
        return result

    def spread(self, counts: Sequence[int], pads: Pads) -> list[int]:
        """The sizes that so many windows cover, less the padding."""
        axes = zip(counts, self.strides, self.spans, pads, strict=True)
        return [(count - 1) * stride + span - sum(pad) for count, stride, span, pad in axes]


def read_window(node: ir.Node, kernel: Sequence[int] | None = None) -> Window:
    """The window of a convolution or pool. Pass `kernel` where the weights give it."""
    attributes = node.attributes
    kernel = list(kernel or attributes.get_ints("kernel_shape", ()))
    count, auto_pad = len(kernel), attributes.get_string("auto_pad") or "NOTSET"
    pads = (attributes.get_ints("pads") if auto_pad == "NOTSET" else None) or [0] * 2 * count
    return Window(
        kernel,
        list(attributes.get_ints("strides") or [1] * count),
        list(attributes.get_ints("dilations") or [1] * count),
        auto_pad,
        list(zip(pads[:count], pads[count:], strict=False)),
        attributes.get_int("ceil_mode", 0) != 0,
    )
