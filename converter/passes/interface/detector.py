"""Making a model a detector: its outputs become candidates, and it gains a suppression stage."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from normfold.converter.passes.canonical.canonicalise import canonicalise
from normfold.converter.passes.half.operands import keep_float32
from normfold.converter.passes.half.report import Fault
from normfold.converter.passes.interface.decoding import (
    Conversion,
    add_decoding,
    record_conversion,
    recorded_conversion,
)
from normfold.converter.passes.interface.detector_layout import Probe, find_decoding
from normfold.converter.passes.interface.options import CoreMLOptions, ImageInput
from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.engines.ort import exact_runner
from normfold.runtime.graph import ops
from normfold.runtime.graph.interface import ImageSpec, class_names, input_specs, mark_classes
from normfold.runtime.graph.suppression import Suppression, mark_suppression, suppression_of
from normfold.runtime.graph.values import extent, maker, op, operands, sizes
from normfold.runtime.samples.fitting import channel_axis
from normfold.runtime.samples.options import ImageOptions
from normfold.runtime.samples.photos import photo_like
from normfold.runtime.samples.pixels import preprocessed

# After an ML Program, Core ML's suppression has been seen to return wrong boxes at many counts of
# classes (coremltools issues 2158 and 2445). Multiples of 80 are known to work on devices.
_CLASS_MULTIPLE = 80

_BOX_ARITHMETIC = ops.MOVES_DATA | {"Add", "Cast", "Clip", "Div", "Exp", "Mul", "Pow", "Sub"}
_BOXES = Fault(
    "float16 is too coarse for the corners of small boxes",
    "leave --detector out, and decode the boxes in the app",
)


def with_image_input(
    options: CoreMLOptions, source: ir.Model, flags: ImageOptions | None
) -> CoreMLOptions:
    """A detector takes an image, preprocessed as the flags for samples say."""
    specs, flags = input_specs(source), flags or ImageOptions()
    if options.detector is None:
        return options
    if len(specs) != 1:
        raise NormfoldError(
            f"A detector takes one picture and nothing else, but not {'; '.join(map(str, specs))}."
        )
    if options.images or specs[0].image is not None:
        return options
    image = ImageInput(flags.scale, flags.mean, flags.std, "BGR" if flags.bgr else "RGB")
    return replace(options, images={"": image})


def make_detector(model: ir.Model, options: CoreMLOptions) -> list[str]:
    """Of a model whose inputs are settled. One that is a detector stays one. Returns notes."""
    stage, notes = suppression_of(model), []
    if stage is None and options.detector is None:
        if (options.iou_threshold, options.confidence_threshold) != (None, None):
            raise NormfoldError("The two thresholds are for a detector; give --detector too.")
        return []
    if stage is not None and options.detector is not None:
        raise NormfoldError("The source is a detector and stays one; leave --detector out.")
    classes = class_names(model) if options.classes is None else options.classes
    made = recorded_conversion(model)
    decoding = None if made is None else made.decoding
    if options.detector is not None:
        assert classes is not None
        bounds = options.size_ranges([spec.name for spec in input_specs(model)])
        usual = [size.usual for size in next(iter(bounds.values()), ())]
        decoding = find_decoding(probe(model, usual), options.detector, classes)
        add_decoding(model, decoding)
        canonicalise(model)
        notes.append(f"The detector takes its {decoding}.")
    if (count := extent(model.graph.outputs[0], 1)) is None:
        raise NormfoldError("The detector's number of classes is not fixed; give --shape.")
    if classes is not None and len(classes) != count:
        raise NormfoldError(f"There are {len(classes)} class names, but the detector has {count}.")

    stage = wanted_stage(stage, options)
    if stage.doubles:
        notes.append("To an app, the detector's outputs are now float32 arrays, and not double.")
    if stage.padding is None or options.classes is not None:
        unused = -count % _CLASS_MULTIPLE if stage.padding is None else len(stage.padding)
        stage = replace(stage, padding=_unused_labels(classes or range(count), unused))
        if unused:
            notes.append(
                f"An app sees {count + unused} classes, of which the last {unused} always score 0: "
                "Core ML's suppression is known to return wrong boxes at other counts."
            )
    mark_suppression(model, replace(stage, doubles=False))
    if classes is not None:
        mark_classes(model, classes)
        if decoding is not None:
            record_conversion(model, Conversion(decoding, classes, stage))
    _keep_boxes_exact(model.graph.outputs[1])
    return notes


def wanted_stage(source: Suppression | None, options: CoreMLOptions) -> Suppression:
    """The source's own stage or else the usual one, with the user's thresholds."""
    thresholds = options.iou_threshold, options.confidence_threshold
    return (source or Suppression()).with_thresholds(*thresholds)


def probe(model: ir.Model, shape: Sequence[int] = (), image: ImageSpec | None = None) -> Probe:
    """Run a model on a generated picture. `shape` has its channels first, and is needed where sizes
    are flexible. `image` is the preprocessing of a model that has none of its own."""
    spec = input_specs(model)[0]
    _, channels, height, width = shape or [n if isinstance(n, int) else 1 for n in spec.shape or ()]
    picture = photo_like(1, channels, height, width)
    if image is not None and spec.image is None:
        picture = np.moveaxis(preprocessed(picture, image), 1, channel_axis(spec))
    outputs = exact_runner(model)({spec.name: picture.astype(spec.dtype)})
    if not all(np.isfinite(a).all() for a in outputs.values() if a.dtype.kind == "f"):
        raise NormfoldError(
            "The network's outputs are not finite on a picture; check --scale, --mean and --std."
        )
    return Probe(model, outputs, height, width)


def _unused_labels(classes: Sequence[str] | Sequence[int], count: int) -> list[str] | list[int]:
    numbers = [name for name in classes if isinstance(name, int)]
    if numbers:
        return list(range(max(numbers) + 1, max(numbers) + 1 + count))
    return [f"unused_{len(classes) + index}" for index in range(count)]


def _keep_boxes_exact(boxes: ir.Value) -> None:
    """Keep in float32 the arithmetic between the heads and the boxes.

    Float16 holds a place beyond pixel 512 to half a pixel, and a small box's size is the difference
    of two such places. The offsets that the heads predict are small, and lose nothing.
    """
    waiting, seen = [boxes], set()
    while waiting:
        node = maker(waiting.pop())
        if node is None or node in seen:
            continue
        seen.add(node)
        mixes_corners = op(node) == "MatMul" and (4, 4) in map(sizes, node.inputs)
        if op(node) in _BOX_ARITHMETIC or mixes_corners:
            keep_float32(node, _BOXES)
            waiting += operands(node)
