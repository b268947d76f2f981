"""Turning a network's raw outputs into what an app wants: probabilities, pictures and masks.

The file records each step, so that a later check can give its reference the same ones.
"""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir

from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.base.record import Record
from normfold.runtime.base.types import Array
from normfold.runtime.graph.builder import Builder
from normfold.runtime.graph.features import PixelLayout, mark_features, read_features
from normfold.runtime.graph.interface import TensorSpec
from normfold.runtime.graph.ops import RESHAPES
from normfold.runtime.graph.values import maker, op, origin
from normfold.runtime.graph.walk import values_of
from normfold.runtime.samples.fitting import channel_axis

RESULTS = Record("normfold.results", 1)

_MOST_MASK_CLASSES = 256


@dataclass
class ResultSteps:
    """By output name."""

    softmax: dict[str, int] = field(default_factory=dict)
    """The axis of the classes."""
    pictures: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The channels' `axis`, their `layout`, and each one's number for `black` and for `white`."""
    masks: dict[str, int] = field(default_factory=dict)
    """The axis of the classes."""


def recorded_steps(model: ir.Model) -> ResultSteps:
    found = RESULTS.load(
        model.metadata_props,
        lambda fields: ResultSteps(fields["softmax"], fields["pictures"], fields["masks"]),
    )
    return found or ResultSteps()


def apply_steps(model: ir.Model, steps: ResultSteps) -> bool:
    """Take those of the steps that the model lacks and has an output for. Says if there was one."""
    graph, done, features = model.graph, recorded_steps(model), read_features(model)
    b = Builder(graph, taken=[value.name for value in values_of(graph)], inferring=True)
    changed = False
    for index, value in enumerate(list(graph.outputs)):
        y, name = value, str(value.name)
        b.scope = name
        if name in steps.softmax.keys() - done.softmax.keys() and not gives_probabilities(y):
            y = b.op("Softmax", y, axis=done.softmax.setdefault(name, steps.softmax[name]))
        if name in steps.masks.keys() - done.masks.keys():
            best = b.op(
                "ArgMax", y, axis=done.masks.setdefault(name, steps.masks[name]), keepdims=0
            )
            y = b.op("Cast", b.op("Unsqueeze", best, [1]), to=int(ir.DataType.FLOAT))
            features.pictures[name] = "GRAYSCALE"
            features.masks.append(name)
        if name in steps.pictures.keys() - done.pictures.keys():
            picture = done.pictures[name] = steps.pictures[name]
            y, features.pictures[name] = _as_pixels(b, y, picture), picture["layout"]
        if y is not value:
            value.name, y.name, y.doc_string = b.unique(f"{name}.raw"), name, value.doc_string
            y.metadata_props.update(value.metadata_props)
            graph.outputs[index], changed = y, True
    if changed:
        model.metadata_props.update(RESULTS.dump(asdict(done)))
        mark_features(model, features)
    return changed


def _as_pixels(b: Builder, y: ir.Value, picture: Mapping[str, Any]) -> ir.Value:
    if y.dtype != ir.DataType.FLOAT:
        y = b.op("Cast", y, to=int(ir.DataType.FLOAT))
    if picture["axis"] == -1:
        y = b.op("Transpose", y, perm=[0, 3, 1, 2])
    black, white = (np.reshape(picture[end], (1, -1, 1, 1)) for end in ("black", "white"))
    if ((scale := 255 / (white - black)) != 1).any():
        y = b.op("Mul", y, scale.astype(np.float32))
    if black.any():
        y = b.op("Add", y, (-black * scale).astype(np.float32))
    return b.op("Clip", y, 0.0, 255.0)


def gives_probabilities(value: ir.Value) -> bool:
    return op(maker(origin(value, RESHAPES | {"Identity", "Cast"}))) in ("Softmax", "Sigmoid")


def class_axis(spec: TensorSpec, classes: int | None) -> int | None:
    """Where an output has its scores: the usual axis, or the other if the classes fit that."""
    if spec.dtype.kind != "f" or not spec.shape:
        return None
    shape, rank = spec.shape, len(spec.shape)
    usual = [1, rank - 1] if rank > 3 else [rank - 1, min(1, rank - 1)]
    fitting = (axis for axis in usual if shape[axis] != 1 and classes in (None, shape[axis]))
    return next(fitting, None)


def softmax_step(outputs: Sequence[TensorSpec], classes: int | None) -> dict[str, int]:
    axes = {spec.name: axis for spec in outputs if (axis := class_axis(spec, classes)) is not None}
    if len(axes) == 1 or (axes and classes is not None):
        return dict([next(iter(axes.items()))])
    problem = "--classes tells which of them" if axes else "none of them"
    each = "each class" if classes is None else f"each of the {classes} classes"
    raise NormfoldError(
        f"--softmax needs one output with a score for {each}, and {problem} has: "
        f"{'; '.join(map(str, outputs))}."
    )


def mask_axis(spec: TensorSpec, classes: int | None) -> int | None:
    """The axis of the classes in an output that --image-output names; None if it is a picture."""
    if spec.shape is None or len(spec.shape) != 4 or spec.dtype.kind not in "fu":
        raise NormfoldError(
            f"An image output has the axes batch, channels, height and width, but it is {spec}."
        )
    axis = None if classes is None else class_axis(spec, classes)
    if axis is None and spec.shape[channel_axis(spec)] in (1, 3):
        return None
    if not isinstance(count := spec.shape[axis := axis or 1], int) or count > _MOST_MASK_CLASSES:
        raise NormfoldError(
            f"An image has 1 or 3 channels, and a mask at most {_MOST_MASK_CLASSES} classes, but "
            f"the output is {spec}."
        )
    return axis


def picture_step(
    spec: TensorSpec, black: Array, white: Array, colours: PixelLayout
) -> dict[str, Any]:
    grey = (spec.shape or ())[axis := channel_axis(spec)] == 1
    layout = "GRAYSCALE" if grey else "BGR" if colours == "BGR" else "RGB"
    return {"axis": axis, "layout": layout, "black": black.tolist(), "white": white.tolist()}
