"""The geometry of a sliding window, which convolutions and pools share."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from normfold.converter.targets.coreml import mil
from normfold.converter.targets.coreml.mil import Unsupported, Var, mb
from normfold.converter.targets.coreml.sizes import known

Pads = list[tuple[int, int]]


@dataclass(frozen=True)
class Window:
    kernel: list[int]
    strides: list[int]
    dilations: list[int]
    auto_pad: str
    pads: Pads

    @property
    def spans(self) -> list[int]:
        return [(k - 1) * d + 1 for k, d in zip(self.kernel, self.dilations, strict=True)]

    def taps(self, axis: int) -> list[slice]:
        """For each place in the window, the inputs that it meets along one padded axis."""
        span, stride = self.spans[axis], self.strides[axis]
        places = range(0, span, self.dilations[axis])
        return [slice(place or None, place + 1 - span or None, stride) for place in places]

    def spread(self, sizes: Sequence[int], pads: Pads) -> list[int]:
        """The sizes that so many windows cover, less the padding."""
        axes = zip(sizes, self.strides, self.spans, pads, strict=True)
        return [(count - 1) * stride + span - sum(pad) for count, stride, span, pad in axes]

    def halves(self, total: int) -> tuple[int, int]:
        before = total // 2 if self.auto_pad == "SAME_UPPER" else total - total // 2
        return before, total - before

    def padding(self, x: Var) -> Pads | None:
        """None where SAME padding depends on a flexible size."""
        if not self.auto_pad.startswith("SAME"):
            return self.pads
        pads = []
        for size, span, stride in zip(known(x)[2:], self.spans, self.strides, strict=True):
            if size is None and stride > 1:
                return None
            pads.append(self.halves(max(0, span - ((size or 1) % stride or stride))))
        return pads

    def arguments(self, pads: Pads | None) -> dict[str, Any]:
        if pads is None:
            if self.auto_pad == "SAME_LOWER" and mil.version() < mil.IOS16:
                raise Unsupported("SAME_LOWER padding of a flexible size needs --minimum-os iOS16")
            return {"pad_type": "same" if self.auto_pad == "SAME_UPPER" else "same_lower"}
        return {"pad_type": "custom" if np.any(pads) else "valid", "pad": np.ravel(pads).tolist()}


def read_window(node: ir.Node, kernel: list[int] | None = None) -> Window:
    kernel = kernel or list(node.attributes["kernel_shape"].as_ints())
    count = len(kernel)
    if not 1 <= count <= 3:
        raise Unsupported(f"it has {count} spatial axes, and Core ML takes 1 to 3")
    get = node.attributes.get_ints
    auto_pad = node.attributes.get_string("auto_pad", "NOTSET")
    pads = get("pads", [0] * 2 * count) if auto_pad in ("NOTSET", "") else [0] * 2 * count
    if min(pads) < 0:
        raise Unsupported("its padding is negative")
    strides, dilations = list(get("strides", [1] * count)), list(get("dilations", [1] * count))
    pairs = list(zip(pads[:count], pads[count:], strict=True))
    return Window(kernel, strides, dilations, auto_pad, pairs)


def padded(x: Var, pads: Pads, value: float = 0.0) -> Var:
    if not np.any(pads):
        return x
    return mb.pad(x=x, pad=[0] * 4 + np.ravel(pads).tolist(), mode="constant", constant_val=value)
