"""The sizes that a flexible input takes, where its format allows only some."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.base.types import Tensors
from normfold.runtime.graph.interface import format_shape

BATCH = "batch"
"""The name of a first axis that the file leaves implied, and that so takes any size."""

SHAPES_KEY = "normfold.shapes"

_MAX_TRIAL_ELEMENTS = 2**22


@dataclass(frozen=True)
class ShapeLimits:
    """The shapes that a flexible input takes: one of `choices`, or sizes within `ranges`."""

    default: list[int]
    choices: list[list[int]]
    ranges: list[list[int]]
    """The least and the greatest size of each axis; -1 is no upper limit."""

    def allow(self, shape: Sequence[int]) -> bool:
        if self.choices:
            return list(shape) in self.choices
        pairs = zip(shape, self.ranges, strict=True)
        return all(low <= size and (size <= high or high < 0) for size, (low, high) in pairs)

    def __str__(self) -> str:
        if self.choices:
            return " or ".join(map(format_shape, self.choices))
        return format_shape(
            [
                low if low == high else f"{low}..{high if high >= 0 else ''}"
                for low, high in self.ranges
            ]
        )


def mark_limits(value: ir.Value, limits: ShapeLimits) -> None:
    value.metadata_props[SHAPES_KEY] = json.dumps(vars(limits))


def shape_limits(value: ir.Value) -> ShapeLimits | None:
    text = value.metadata_props.get(SHAPES_KEY)
    return None if text is None else ShapeLimits(**json.loads(text))


def check_feeds(inputs: Sequence[ir.Value], feeds: Tensors) -> None:
    """Refuse sizes that the graph could compute but that Core ML would not take."""
    for value in inputs:
        if (limits := shape_limits(value)) is not None and value.shape is not None:
            shape = feeds[str(value.name)].shape
            if not limits.allow((1, *shape[1:]) if value.shape[0] == BATCH else shape):
                raise NormfoldError(
                    f"Input '{value.name}' has the shape {format_shape(shape)}, but the Core ML "
                    f"model takes {limits}."
                )


def input_limits(model: ir.Model) -> dict[str, ShapeLimits]:
    """Of the inputs that have any, by name."""
    limits = {str(value.name): shape_limits(value) for value in model.graph.inputs}
    return {name: found for name, found in limits.items() if found is not None}


def usual_shapes(model: ir.Model) -> dict[str, tuple[int, ...]]:
    """The default shape of each flexible input."""
    return {name: tuple(limits.default) for name, limits in input_limits(model).items()}


def trial_shapes(limits: Mapping[str, ShapeLimits]) -> list[dict[str, tuple[int, ...]]]:
    """Shapes of the flexible inputs that a check should run, the default first.

    They are all the enumerated shapes, which several inputs pair by position, or a range's default
    and ends. An upper end too large to run quickly gives way to twice the default.
    """
    listed = {name: own.choices or _ends(own) for name, own in limits.items()}
    trials = [{name: tuple(own.default) for name, own in limits.items()}]
    for index in range(max(map(len, listed.values()), default=0)):
        trial = {name: tuple(shapes[index % len(shapes)]) for name, shapes in listed.items()}
        trials += [] if trial in trials else [trial]
    return trials


def _ends(limits: ShapeLimits) -> list[list[int]]:
    highs = [high if high >= 0 else _MAX_TRIAL_ELEMENTS + 1 for _, high in limits.ranges]
    if math.prod(highs) > _MAX_TRIAL_ELEMENTS:
        highs = [min(2 * size, high) for size, high in zip(limits.default, highs, strict=True)]
    return [[max(low, 1) for low, _ in limits.ranges], highs]
