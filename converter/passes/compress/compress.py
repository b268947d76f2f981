"""Compressing a folded model."""

import onnx_ir as ir

from normfold.converter.passes.compress.calibration import Calibration
from normfold.converter.passes.compress.int8.quantise import quantise
from normfold.converter.passes.compress.options import Compression, Packing
from normfold.converter.passes.compress.report import LayerWidth
from normfold.converter.passes.compress.weights import FileSize, compress_weights


def compress(
    model: ir.Model,
    options: Compression,
    calibration: Calibration,
    packing: Packing,
    half: bool,
    file_size: FileSize,
) -> list[LayerWidth]:
    """In place. `half` says that the model will be narrowed to float16."""
    if options.int8:
        return quantise(model, calibration, packing, half)
    return compress_weights(model, options, calibration, packing, half, file_size)
