"""Giving a canonical model the interface that an app wants. It runs before folding."""

from collections import Counter

import onnx_ir as ir

from normfold.converter.passes.canonical.canonicalise import canonicalise
from normfold.converter.passes.interface.classifier import find_classifier
from normfold.converter.passes.interface.detector import make_detector
from normfold.converter.passes.interface.images import take_image
from normfold.converter.passes.interface.options import (
    CoreMLOptions,
    SizeRange,
    by_input,
    is_channels_last,
)
from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.graph.features import read_features
from normfold.runtime.graph.inference import ShapeError
from normfold.runtime.graph.interface import (
    TensorSpec,
    describe,
    format_shape,
    input_specs,
)
from normfold.runtime.graph.shape_limits import ShapeLimits, trial_shapes, usual_shapes

_GROWTH = 2**28
"""Bytes that one constant may grow by: a table is better stored than computed on a phone."""

_KEEP_SCORES = ("Identity", "Cast", "Reshape", "Flatten", "Squeeze")


def fit_interface(model: ir.Model, options: CoreMLOptions) -> list[str]:
    """Settle the shapes and image inputs in place. Returns notes for the user."""
    graph = model.graph
    names = [spec.name for spec in input_specs(model)]
    bounds = options.size_ranges(names)
    images = by_input(options.images, names, "--image")
    notes, open_sizes, shapes, usual = [], [], {}, usual_shapes(model)
    for value in graph.inputs:
        spec = describe(value)
        if spec.name in bounds:
            _bound(value, bounds[spec.name], spec.name in images and is_channels_last(spec.shape))
        elif spec.name in usual and not spec.is_static:
            shapes[spec.name] = list(usual[spec.name])
            notes.append(
                f"The flexible input '{spec.name}' is fixed at its default, "
                f"{format_shape(usual[spec.name])}; keep a choice with --enumerate or --range."
            )
        elif spec.shape is None or not all(isinstance(size, int) for size in spec.shape[1:]):
            open_sizes.append(spec)
        elif spec.shape and not isinstance(spec.shape[0], int):
            shapes[spec.name] = [1, *(size for size in spec.shape[1:] if isinstance(size, int))]
            # An app never saw the batch of an image, or one that its file left implied.
            if spec.image is None and spec.name not in read_features(model).unbatched:
                notes.append(
                    f"The dynamic batch of '{spec.name}' is 1 in Core ML; "
                    "choose another with --shape, or several with --range."
                )
    if open_sizes:
        raise NormfoldError(_ask_for_shapes(open_sizes, len(names) > 1))
    for name, image in images.items():
        value = graph.inputs[names.index(name)]
        if name in shapes:
            value.shape = ir.Shape(shapes.pop(name))
        take_image(graph, value, image)
    canonicalise(model, shapes, growth=_GROWTH, unroll=True)
    notes += make_detector(model, options)
    if bounds:
        notes += _try_shapes(model, options)
    return notes + _classifier_notes(model, options)


def flexible_limits(model: ir.Model, options: CoreMLOptions) -> dict[str, ShapeLimits]:
    """The shapes that the options allow, for each input that they make flexible."""
    names = [str(value.name) for value in model.graph.inputs]
    choices = options.enumerated_shapes(names)
    return {
        name: ShapeLimits(
            [size.usual for size in sizes],
            [list(shape) for shape in choices.get(name, ())],
            [[size.low, size.high] for size in sizes],
        )
        for name, sizes in options.size_ranges(names).items()
    }


def _try_shapes(model: ir.Model, options: CoreMLOptions) -> list[str]:
    """Core ML compiles for the default and each enumerated shape, so the network must take them.

    A range may have gaps, as where a U-Net needs a multiple of 32.
    """
    notes = []
    for index, shapes in enumerate(trial_shapes(flexible_limits(model, options))):
        try:
            canonicalise(model.clone(), shapes)
        except ShapeError as error:
            sizes = " with ".join(map(format_shape, shapes.values()))
            if options.enumerated or index == 0:
                advice = "Leave it out" if options.enumerated else "Choose another default"
                raise NormfoldError(
                    f"The network cannot take {sizes}. {error.cause} {advice}."
                ) from error
            notes.append(f"The range includes {sizes}, which the network cannot take.")
    return notes


def _bound(value: ir.Value, bounds: list[SizeRange], channels_last: bool) -> None:
    """Fix the sizes that have one choice, and leave the others open."""
    spec = describe(value)
    if channels_last and len(bounds) == 4:  # An image's bounds come channels first.
        bounds = [bounds[axis] for axis in (0, 2, 3, 1)]
    shape = (None,) * len(bounds) if spec.shape is None else spec.shape
    asked = format_shape([b.low if b.low == b.high else f"{b.low}..{b.high}" for b in bounds])
    if len(shape) != len(bounds) or any(
        isinstance(size, int) and not size == bound.low == bound.high
        for size, bound in zip(shape, bounds, strict=True)
    ):
        raise NormfoldError(
            f"Input {spec} cannot take the sizes {asked}. Only sizes that are dynamic in the "
            "source can vary: export it with dynamic axes, and give no --shape for this input."
        )
    value.shape = ir.Shape(
        [b.low if b.low == b.high else f"{spec.name}_{axis}" for axis, b in enumerate(bounds)]
    )


def _ask_for_shapes(specs: list[TensorSpec], by_name: bool) -> str:
    def example(spec: TensorSpec) -> str:
        shape = ("SIZES",) if spec.shape is None else spec.shape
        sizes = [n if isinstance(n, int) else "N" if axis else 1 for axis, n in enumerate(shape)]
        given = "SIZES" if spec.shape is None else ",".join(map(str, sizes))
        return f"--shape {spec.name}={given}" if by_name else f"--shape {given}"

    return (
        f"Core ML needs the dynamic sizes of {' and '.join(map(str, specs))}. "
        f"Fill in {' '.join(map(example, specs))}, or allow several with --enumerate or --range."
    )


def _classifier_notes(model: ir.Model, options: CoreMLOptions) -> list[str]:
    if (found := find_classifier(model, options)) is None or options.classes is None:
        return []
    output, notes = model.graph.outputs[found[0]], []
    node = output.producer()
    while node is not None and node.op_type in _KEEP_SCORES:
        node = node.inputs[0].producer() if node.inputs[0] is not None else None
    if node is None or node.op_type not in ("Softmax", "Sigmoid"):
        notes.append(
            f"'{output.name}' does not come from a softmax, so the classifier's confidences are "
            "the network's raw scores."
        )
    if repeated := [name for name, count in Counter[object](found[1]).items() if count > 1]:
        notes.append(
            f"The class name {repeated[0]!r} is repeated, and an app sees one confidence a name; "
            f"all scores are in '{output.name}'."
        )
    return notes
