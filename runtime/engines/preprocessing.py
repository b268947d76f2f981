"""Refusing a preprocessing of pictures that the network was not trained with."""

from collections.abc import Callable

import onnx_ir as ir

from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.base.types import Array, Samples
from normfold.runtime.engines.first_norms import ask_norms
from normfold.runtime.graph.interface import TensorSpec, input_specs
from normfold.runtime.samples.options import ImageOptions
from normfold.runtime.samples.pixels import (
    as_pixels,
    describe_preprocessing,
    image_spec,
    picture_channels,
    some_pictures,
)
from normfold.runtime.samples.read import are_pictures


def check_image_files(
    model: ir.Model, samples: Samples, flags: ImageOptions | None, check: bool = False
) -> list[str]:
    """Judge the preprocessing that made samples of images. Arrays are taken as they are."""
    warnings = []
    for spec in input_specs(model):
        channels, rows = picture_channels(spec), samples.get(spec.name)
        if rows is not None and are_pictures(rows) and channels and spec.image is None:
            own = (flags or ImageOptions()).or_recorded(spec)
            pictures = as_pixels(some_pictures(rows, spec), image_spec(own, channels))
            warnings += judge_preprocessing(model, spec, own, pictures, check, built_in=False)
    return warnings


def default_check(read: Callable[[], ir.Model]) -> Callable[[Samples, ImageOptions], None]:
    """`check_image_files` for a session: the model is read only if images come with no scaling,
    and not again once that has passed."""
    passed = False

    def check(samples: Samples, flags: ImageOptions) -> None:
        nonlocal passed
        if not (passed or flags.normalises) and any(map(are_pictures, samples.values())):
            check_image_files(read(), samples, flags)
            passed = True

    return check


def judge_preprocessing(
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
