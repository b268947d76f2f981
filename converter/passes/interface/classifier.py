"""Which output of a model holds the scores of its classes."""

import math
from collections.abc import Sequence

import onnx_ir as ir

from normfold.converter.passes.interface.options import CoreMLOptions
from normfold.converter.passes.interface.results import class_axis
from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.graph.features import read_features
from normfold.runtime.graph.interface import class_names, output_specs
from normfold.runtime.graph.state import state_pairs
from normfold.runtime.graph.suppression import suppression_of


def find_classifier(
    model: ir.Model, options: CoreMLOptions
) -> tuple[int, Sequence[str] | Sequence[int]] | None:
    """The position of the first output with one score a class, and the classes.

    They come from the options or, where the source was a classifier itself, from the model.
    """
    classes = class_names(model) if options.classes is None else options.classes
    if classes is None or suppression_of(model) is not None:
        return None
    outputs = output_specs(model)
    for index, spec in enumerate(outputs):
        if spec.name in state_pairs(model).values():
            continue
        fixed = [size for size in spec.shape or () if isinstance(size, int)]
        whole = spec.shape is not None and len(fixed) == len(spec.shape)
        if whole and spec.dtype.kind == "f" and math.prod(fixed) == len(classes) in fixed:
            return index, classes
    if find_segmenter(model, options) is not None:
        return None
    raise NormfoldError(
        f"There are {len(classes)} class names, but no output holds just that many scores: "
        f"{'; '.join(map(str, outputs))}. A Core ML classifier takes one sample at a time."
    )


def find_segmenter(model: ir.Model, options: CoreMLOptions) -> Sequence[str] | Sequence[int] | None:
    """The classes, if an output gives each pixel their scores or the number of one of them."""
    classes = class_names(model) if options.classes is None else options.classes
    if classes is None or suppression_of(model) is not None:
        return None
    for spec in output_specs(model):
        shape = spec.shape or ()
        planes = sum(size != 1 for size in shape[1:]) > 2 and class_axis(spec, len(classes))
        numbers = spec.dtype.kind in "iu" and len(shape) > 2 and 1 not in shape[-2:]
        if (len(shape) == 4 and planes) or numbers or spec.name in read_features(model).masks:
            return classes
    return None
