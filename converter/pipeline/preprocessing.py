"""Refusing, before any work, a preprocessing of pictures that the network was not trained with."""

import onnx_ir as ir

from normfold.converter.parity.pixels import (
    as_pixels,
    describe_preprocessing,
    image_spec,
    picture_channels,
    some_pictures,
)
from normfold.converter.parity.preprocessing import ask_norms
from normfold.converter.passes.interface.options import CoreMLOptions, by_input
from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.base.types import Array, Samples
from normfold.runtime.graph.interface import TensorSpec, input_specs
from normfold.runtime.samples.options import ImageOptions
from normfold.runtime.samples.read import are_pictures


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
            warnings += _judge(model, spec, flags[spec.name], pictures, check, built_in=True)
    return warnings


def check_image_files(
    model: ir.Model, samples: Samples, flags: ImageOptions | None, check: bool = False
) -> list[str]:
    """Judge the preprocessing that made samples of image files. Arrays are taken as they are."""
    if not (specs := input_specs(model)):
        return []
    spec, flags = specs[0], flags or ImageOptions()
    channels = picture_channels(spec)
    if not are_pictures(samples[spec.name]) or channels is None or spec.image is not None:
        return []
    flags = flags.or_recorded(spec)
    pictures = as_pixels(some_pictures(samples[spec.name], spec), image_spec(flags, channels))
    return _judge(model, spec, flags, pictures, check, built_in=False)


def _judge(
    model: ir.Model,
    spec: TensorSpec,
    flags: ImageOptions,
    pictures: Array | None,
    check: bool,
    built_in: bool,
) -> list[str]:
    """A default must not be contradicted and, if it is `built_in`, must be confirmed. Flags stand
    unless they are far off, and without `check` even then."""
    if flags.normalises and not check:
        return []
    image = image_spec(flags, picture_channels(spec) or 3)
    opinion = ask_norms(model, spec.name, image, pictures)
    what = f"'{spec.name}' would be fed {describe_preprocessing(image)}"
    if opinion is not None and opinion.contradicts:
        finding = f"{what}, which the network's first norms contradict: {opinion.advice}."
        if not flags.normalises:
            raise NormfoldError(f"By default, {finding} Give the flags that it was trained with.")
        if opinion.rules_out:
            raise NormfoldError(f"{finding} Mend the flags, or insist with --no-check.")
        return [finding]
    if built_in and not flags.normalises and (opinion is None or not opinion.plausible):
        raise NormfoldError(
            f"No norm tells how the pictures for '{spec.name}' were preprocessed in training. Say "
            "so with --scale, --mean and --std: --scale 1/255 for 0 to 1, or --scale 1 for bytes."
        )
    return []
