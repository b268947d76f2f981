"""Sliding windows as Core ML's ops take them.

The writer must share no formula of windows or resizing with the reader (`runtime/formats/coreml`).
A saved file is checked by reading it back, and a mistake made on both sides would cancel.
"""

from typing import Any

import numpy as np
import onnx_ir as ir

from normfold.converter.targets.coreml import mil
from normfold.converter.targets.coreml.mil import Unsupported, Var, mb
from normfold.runtime.graph.windows import Pads, Window, read_window


def checked_window(node: ir.Node, kernel: list[int] | None = None) -> Window:
    window = read_window(node, kernel)
    if not 1 <= (count := len(window.kernel)) <= 3:
        raise Unsupported(f"it has {count} spatial axes, and Core ML takes 1 to 3")
    if np.min(window.pads) < 0:
        raise Unsupported("its padding is negative")
    return window


def taps(window: Window, axis: int) -> list[slice]:
    """For each place in the window, the inputs that it meets along one padded axis."""
    span, stride = window.spans[axis], window.strides[axis]
    places = range(0, span, window.dilations[axis])
    return [slice(place or None, place + 1 - span or None, stride) for place in places]


def pad_arguments(window: Window, pads: Pads | None) -> dict[str, Any]:
    """`pads` is None where SAME padding depends on a flexible size."""
    if pads is None:
        if window.auto_pad == "SAME_LOWER" and mil.version() < mil.IOS16:
            raise Unsupported("SAME_LOWER padding of a flexible size needs --minimum-os iOS16")
        return {"pad_type": "same" if window.auto_pad == "SAME_UPPER" else "same_lower"}
    return {"pad_type": "custom" if np.any(pads) else "valid", "pad": np.ravel(pads).tolist()}


def padded(x: Var, pads: Pads, value: float = 0.0) -> Var:
    if not np.any(pads):
        return x
    return mb.pad(x=x, pad=[0] * 4 + np.ravel(pads).tolist(), mode="constant", constant_val=value)
