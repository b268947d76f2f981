"""--softmax and --image-output: as the user asks, or as a saved file says that they were."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from normfold.converter.passes.canonical.canonicalise import canonicalise
from normfold.converter.passes.interface.results import (
    ResultSteps,
    apply_steps,
    mask_axis,
    picture_step,
    recorded_steps,
    softmax_step,
)
from normfold.converter.pipeline.preprocessing import image_flags
from normfold.converter.pipeline.settings import Settings
from normfold.converter.sources.source import Source
from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.base.types import Array
from normfold.runtime.engines.ort import exact_runner
from normfold.runtime.graph.interface import (
    ImageSpec,
    TensorSpec,
    class_names,
    input_specs,
    output_specs,
)
from normfold.runtime.graph.shapes import as_shapes
from normfold.runtime.graph.values import maker, op
from normfold.runtime.samples.fitting import channel_axis
from normfold.runtime.samples.photos import photo_like
from normfold.runtime.samples.pixels import image_spec, picture_channels, preprocessed

_USUAL_RANGES = ((0, 1), (-1, 1), (0, 255))
_SQUASHED = {"Sigmoid": (0, 1), "HardSigmoid": (0, 1), "Tanh": (-1, 1)}
_FREE_SIDE = 128
_OVERSHOOT = 0.25  # Of the range: a network that ends without a clip strays beyond black and white.
_LEAST_SPAN = (
    0.2  # Of the range: any less, and the picture could as well be meant for a smaller one.
)


def results_as_asked(source: Source, settings: Settings) -> Source:
    if not (settings.softmax or settings.image_outputs):
        return source
    model = source.model.clone()  # Canonical form knows shapes that the file may not state.
    canonicalise(model, as_shapes(settings.shape))
    outputs, steps, notes = output_specs(model), ResultSteps(), list(source.notes)
    classes = settings.app.classes or class_names(model)
    count = None if classes is None else len(classes)
    if settings.softmax:
        steps.softmax = softmax_step(outputs, count)
    asked = settings.image_outputs or {}
    for name, ends in (asked if isinstance(asked, Mapping) else dict.fromkeys(asked)).items():
        if (spec := next((s for s in outputs if name in (s.name, s.alias)), None)) is None:
            known = ", ".join(f"'{spec.name}'" for spec in outputs)
            raise NormfoldError(f"--image-output names '{name}', but the outputs are {known}.")
        if spec.image is not None:
            continue
        if (axis := mask_axis(spec, count)) is not None:
            steps.masks[spec.name] = axis
            notes.append(f"'{name}' becomes a mask: each pixel is the number of its best class.")
            continue
        given = _input_image(model, settings)
        black, white = _range(model, spec, given) if ends is None else np.reshape(ends, (2, 1))
        if (black == white).any() or not np.isfinite([black, white]).all():
            raise NormfoldError(f"--image-output needs two different numbers for '{name}'.")
        steps.pictures[spec.name] = picture_step(
            spec, black, white, given.layout if given else "RGB"
        )
        notes.append(
            f"'{name}' becomes an image, with {black[0]:.3g} as black and {white[0]:.3g} as white."
        )
    return replace(_with_steps(source, steps), notes=notes)


def results_as_recorded(reference: Source, candidate: ir.Model) -> Source:
    return _with_steps(reference, recorded_steps(candidate))


def _with_steps(source: Source, steps: ResultSteps) -> Source:
    """The source's own framework lacks the steps, so its graph takes over as the reference."""
    return replace(source, reference=None) if apply_steps(source.model, steps) else source


def _input_image(model: ir.Model, settings: Settings) -> ImageSpec | None:
    """How the model's only input is made from pixels, where that is known."""
    if len(specs := input_specs(model)) != 1 or (channels := picture_channels(specs[0])) is None:
        return None
    flags = image_flags(model, settings.app).get(specs[0].name)
    if flags is None and settings.images is not None and settings.images.normalises:
        flags = settings.images
    usual = 1 / 255 if specs[0].dtype.kind == "f" else 1
    return specs[0].image or (None if flags is None else image_spec(flags, channels, usual))


def _range(model: ir.Model, spec: TensorSpec, given: ImageSpec | None) -> tuple[Array, Array]:
    """Black and white in an output: by its last op, or else by what it makes of a picture."""
    [value] = (value for value in model.graph.outputs if value.name == spec.name)
    if (ends := _SQUASHED.get(op(maker(value)) or "")) is not None or spec.dtype.kind == "u":
        return np.array((ends or (0, 255))[:1]), np.array((ends or (0, 255))[1:])
    seen = ""
    if given is not None:
        choices = [(np.array([low]), np.array([high])) for low, high in _USUAL_RANGES]
        if len(given.bias) == (spec.shape or ())[channel_axis(spec)]:
            black, white = preprocessed(np.array([0, 255]), given)[:, 0].T
            choices.insert(0, (black, white))  # Many networks give back what they take.
        low, high = np.quantile(_on_a_picture(model, spec, given), [0.01, 0.99])
        for black, white in choices:
            start, end = (
                (number - black.min()) / (white.max() - black.min()) for number in (low, high)
            )
            if start > -_OVERSHOOT and end < 1 + _OVERSHOOT and end - start > _LEAST_SPAN:
                return black, white
        seen = f" On a picture it runs from {low:.3g} to {high:.3g}."
    raise NormfoldError(
        f"Nothing tells which numbers of '{spec.name}' are black and white.{seen} Say so, as in "
        f"--image-output {spec.name}=0..1."
    )


def _on_a_picture(model: ir.Model, output: TensorSpec, image: ImageSpec) -> Array:
    [spec] = input_specs(model)
    axis, shape = channel_axis(spec), spec.shape or ()
    sides = shape[1:3] if axis == -1 else shape[2:]
    height, width = (side if isinstance(side, int) else _FREE_SIDE for side in sides)
    x = photo_like(shape[0] if isinstance(shape[0], int) else 1, len(image.bias), height, width)
    x = np.moveaxis(x if spec.image else preprocessed(x, image), 1, axis)
    return exact_runner(model)({spec.name: x.astype(spec.dtype, order="C")})[output.name]
