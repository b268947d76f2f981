"""Judging, before any work, the preprocessing that is to be built into a file."""

import onnx_ir as ir

from normfold.converter.passes.interface.options import CoreMLOptions, by_input
from normfold.runtime.base.types import Samples
from normfold.runtime.engines.preprocessing import judge_preprocessing
from normfold.runtime.graph.interface import input_specs
from normfold.runtime.samples.options import ImageOptions
from normfold.runtime.samples.pixels import (
    some_pictures,
)


def image_flags(model: ir.Model, options: CoreMLOptions) -> dict[str, ImageOptions]:
    """What the user said of each input that is to take an image."""
    images = by_input(options.images, [spec.name for spec in input_specs(model)], "--image")
    return {
        name: ImageOptions(
            None,
            image.scale,
            None if image.mean is None else tuple(image.mean),
            None if image.std is None else tuple(image.std),
            image.color == "BGR",
        )
        for name, image in images.items()
    }


def check_image_inputs(
    model: ir.Model, options: CoreMLOptions, pixels: Samples | None, check: bool
) -> list[str]:
    """Judge the preprocessing that is to be built into a file. Returns warnings."""
    flags, warnings = image_flags(model, options), []
    for spec in input_specs(model):
        if spec.name in flags and spec.dtype.kind == "f":
            pictures = None if pixels is None else some_pictures(pixels[spec.name], spec)
            warnings += judge_preprocessing(
                model, spec, flags[spec.name], pictures, check, built_in=True
            )
    return warnings
