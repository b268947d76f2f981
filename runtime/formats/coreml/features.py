"""A Core ML model's description of its inputs and outputs, in the IR's terms."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir

from normfold.runtime.base.limits import MAX_INPUT_ELEMENTS, check_shape
from normfold.runtime.base.record import Record
from normfold.runtime.formats.coreml.builder import Unreadable, choose
from normfold.runtime.graph.builder import Tensor
from normfold.runtime.graph.features import PixelLayout
from normfold.runtime.graph.interface import ImageSpec, format_shape
from normfold.runtime.graph.shape_limits import BATCH, ShapeLimits, mark_limits

_LAYOUTS: dict[str, PixelLayout] = {
    "RGB": "RGB", "BGR": "BGR", "GRAYSCALE": "GRAYSCALE", "GRAYSCALE_FLOAT16": "GRAYSCALE",
}  # fmt: skip
# Core ML computes in float32 at most, so an array of doubles is presented as float32.
_ARRAY_TYPES = {
    "DOUBLE": np.float32, "FLOAT32": np.float32, "FLOAT16": np.float16, "INT32": np.int32,
    "INT8": np.int8,
}  # fmt: skip


@dataclass
class Results:
    """What reading one program or network gives, by saved name."""

    outputs: dict[str, Tensor] = field(default_factory=dict)
    images: dict[str, ImageSpec] = field(default_factory=dict)
    classes: list[str] | list[int] | None = None
    state: dict[str, Tensor] = field(default_factory=dict)


def enum_name(message: Any, name: str) -> str:
    number = getattr(message, name)
    value = message.DESCRIPTOR.fields_by_name[name].enum_type.values_by_number.get(number)
    if value is None:
        raise Unreadable(f"with {name} number {number}")
    return str(value.name)


def description(spec: Any) -> Any:
    """The inputs and outputs of the model, or of its default function if it has several."""
    whole = spec.description
    named = (f for f in whole.functions if f.name == whole.defaultFunctionName)
    return next(named, whole)


def is_image(feature: Any) -> bool:
    return bool(feature.type.WhichOneof("Type") == "imageType")


def layout(feature: Any) -> PixelLayout:
    return choose(_LAYOUTS, enum_name(feature.type.imageType, "colorSpace"), "colour space")


def holds_bytes(feature: Any) -> bool:
    """Whether a feature is an image of 8-bit pixels."""
    image = feature.type.imageType
    return is_image(feature) and enum_name(image, "colorSpace") != "GRAYSCALE_FLOAT16"


def feature_dtype(feature: Any) -> np.dtype[Any]:
    kind = feature.type.WhichOneof("Type")
    if kind == "imageType":
        return np.dtype(np.float32 if holds_bytes(feature) else np.float16)
    if kind != "multiArrayType":
        raise Unreadable(f"of type {str(kind).removesuffix('Type')}")
    return np.dtype(
        choose(_ARRAY_TYPES, enum_name(feature.type.multiArrayType, "dataType"), "type")
    )


def declare_input(feature: Any, name: str, *, batched: bool) -> ir.Value:
    """An input as the description states it. Images are [1, channels, height, width].

    `batched` adds the axis that the oldest models leave implied, or frees an image's.
    """
    kind, limits = feature_dtype(feature), feature_limits(feature)
    if batched:
        skip = is_image(feature)
        limits = ShapeLimits(
            [1, *limits.default[skip:]],
            [[1, *shape[skip:]] for shape in limits.choices],
            [[1, 1], *limits.ranges[skip:]] if limits.ranges else [],
        )
    options = limits.choices or [list(ends) for ends in zip(*limits.ranges, strict=True)]
    if any(len(option) != len(limits.default) for option in options):
        raise Unreadable("with shapes of several ranks")
    check_shape("Its shape", limits.default, MAX_INPUT_ELEMENTS)
    shape: list[int | str] = [
        size if all(option[axis] == size for option in options) else f"{name}_size{axis}"
        for axis, size in enumerate(limits.default)
    ]
    if not shape or 0 in shape:
        raise ValueError(f"its shape is {format_shape(shape)}")
    flexible = shape != limits.default
    if batched:
        shape[0] = BATCH
    value = ir.val(name, ir.DataType.from_numpy(kind), shape)
    value.doc_string = feature.shortDescription or None
    if flexible:
        mark_limits(value, limits)
    return value


def feature_limits(feature: Any) -> ShapeLimits:
    if not is_image(feature):
        array = feature.type.multiArrayType
        choices = [list(option.shape) for option in array.enumeratedShapes.shapes]
        ranges = [[r.lowerBound, r.upperBound] for r in array.shapeRange.sizeRanges]
        default = list(array.shape) or next(iter(choices), [low for low, _ in ranges])
        return ShapeLimits(default, choices, ranges)
    image = feature.type.imageType
    front = [1, 1 if layout(feature) == "GRAYSCALE" else 3]
    choices = [[*front, size.height, size.width] for size in image.enumeratedSizes.sizes]
    ranges = []
    if image.HasField("imageSizeRange"):
        sides = image.imageSizeRange.heightRange, image.imageSizeRange.widthRange
        ranges = [[size, size] for size in front] + [[r.lowerBound, r.upperBound] for r in sides]
    return ShapeLimits([*front, image.height, image.width], choices, ranges)


@dataclass(frozen=True)
class Origin:
    """What normfold's writer records of the source model, by saved name."""

    names: Mapping[str, str] = field(default_factory=dict)
    images: Mapping[str, ImageSpec] = field(default_factory=dict)
    dtypes: Mapping[str, np.dtype[Any]] = field(default_factory=dict)
    scalars: frozenset[str] = frozenset()

    def name(self, saved: str) -> str:
        return self.names.get(saved, saved)


ORIGIN = Record("normfold.source", 1)

METADATA_FIELDS = {"author": "author", "license": "license", "version": "versionString"}
"""Keys of the IR's metadata that have a field of their own in Core ML's."""


def origin(spec: Any) -> Origin:
    return ORIGIN.load(spec.description.metadata.userDefined, _origin) or Origin()


def _origin(facts: dict[str, Any]) -> Origin:
    types = facts.get("types", {})
    return Origin(
        {saved: str(name) for saved, name in facts.get("names", {}).items()},
        {
            saved: ImageSpec(
                _LAYOUTS[image["layout"]],
                tuple(map(float, image["scale"])),
                tuple(map(float, image["bias"])),
            )
            for saved, image in facts.get("images", {}).items()
        },
        {
            saved: ir.DataType.from_numpy(np.dtype(kind["dtype"])).numpy()
            for saved, kind in types.items()
            if "dtype" in kind
        },
        frozenset(saved for saved, kind in types.items() if kind.get("scalar")),
    )
