"""What a source says of itself, and keeps unless the user says otherwise."""

import contextlib
from collections.abc import Collection
from dataclasses import replace

import onnx_ir as ir

from normfold.converter.passes.interface.options import (
    SPECIFICATION_VERSIONS,
    CoreMLOptions,
    ImageInput,
    SizeRange,
)
from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.formats.table import specification_version
from normfold.runtime.graph.interface import ImageRecipe, input_specs, mark_recipe
from normfold.runtime.graph.shape_limits import input_limits
from normfold.runtime.graph.state import state_pairs
from normfold.runtime.samples.options import ImageOptions


def inherit(options: CoreMLOptions, source: ir.Model, fixed: Collection[str]) -> CoreMLOptions:
    """The options, with the source's preprocessing, state, minimum OS and flexible shapes where
    they name none.

    `fixed` are the inputs whose shape the user has given.
    """
    for spec in input_specs(source):
        own = ImageOptions().or_recorded(spec)
        given = next(iter(options.images.values()), ImageInput())
        if own.normalises and (given.scale, given.mean, given.std) == (None, None, None):
            image = ImageInput(own.scale, own.mean, own.std, "BGR" if own.bgr else given.color)
            options = replace(options, images={next(iter(options.images), ""): image})
    options = replace(options, state={**state_pairs(source), **options.state})
    too_old = options.state and (specification_version(source) or 0) < options.version
    if options.minimum_os is None and not too_old:
        systems = (
            os for os, n in SPECIFICATION_VERSIONS.items() if n == specification_version(source)
        )
        options = replace(options, minimum_os=next(systems, None))
    if options.enumerated or options.ranges:
        return options
    limits = {name: own for name, own in input_limits(source).items() if name not in fixed}
    # The older format allows what a package does not, such as a range with no end. Such an input
    # is fixed at its default, with a note.
    with contextlib.suppress(NormfoldError):
        return replace(
            options,
            enumerated={
                name: [own.default, *(shape for shape in own.choices if shape != own.default)]
                if len(limits) == 1
                else own.choices  # Several inputs pair their shapes by position.
                for name, own in limits.items()
                if own.choices
            },
            ranges={
                name: [
                    SizeRange(low, high, size)
                    for (low, high), size in zip(own.ranges, own.default, strict=True)
                ]
                for name, own in limits.items()
                if own.ranges
            },
        )
    return options


def update_recipe(model: ir.Model, images: ImageOptions | None, options: CoreMLOptions) -> None:
    """Have a model that takes pictures record the user's flags, so that `run` needs none."""
    specs = input_specs(model)
    if images is None or len(specs) != 1:
        return
    [spec] = specs
    if spec.recipe is not None or (images.resize and (options.images or spec.image)):
        own, interpolation = images.or_recorded(spec), (spec.recipe or ImageRecipe()).interpolation
        mark_recipe(
            model, ImageRecipe(own.resize, interpolation, own.scale, own.mean, own.std, own.bgr)
        )
