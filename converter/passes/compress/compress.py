"""Compressing a folded model."""

import numpy as np
import onnx_ir as ir

from normfold.converter.passes.compress.calibration import Calibration
from normfold.converter.passes.compress.options import Compression, Packing
from normfold.converter.passes.compress.report import LayerWidth
from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.graph.builder import builder_before
from normfold.runtime.graph.edits import discard
from normfold.runtime.graph.linear import read_linear
from normfold.runtime.graph.source_names import source_name


def compress(
    model: ir.Model, options: Compression, calibration: Calibration, packing: Packing, half: bool
) -> list[LayerWidth]:
    """In place. `half` says that the model will be narrowed to float16."""
    if options.bits != 8:
        raise NormfoldError("Only --bits 8 is supported.")
    widths = []
    for layer in filter(None, map(read_linear, list(model.graph))):
        weights, axis, node = layer.weights(), int(layer.transposed), layer.node
        peaks = np.abs(weights).max(
            tuple(a for a in range(weights.ndim) if a != axis), keepdims=True
        )
        scale = np.maximum(peaks / 127, 2**-14).astype(np.float16).astype(np.float32)
        codes = np.clip(np.rint(weights / scale), -127, 127).astype(np.int8)
        old = node.inputs[layer.weight_slot]
        new = builder_before(node).op("DequantizeLinear", codes, scale.ravel(), axis=axis, like=old)
        node.replace_input_with(layer.weight_slot, new)
        discard([old])
        widths.append(LayerWidth(source_name(node), 8, weights.size))
    return widths
