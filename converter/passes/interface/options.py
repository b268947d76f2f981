"""What an app can ask of a Core ML package beyond the network itself."""

import math
import numbers
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

from normfold.runtime.base.errors import NormfoldError

SPECIFICATION_VERSIONS = {
    "iOS15": 6, "iOS16": 7, "iOS17": 8, "iOS18": 9, "iOS26": 10,
    "macOS12": 6, "macOS13": 7, "macOS14": 8, "macOS15": 9, "macOS26": 10,
}  # fmt: skip
DEFAULT_OS = "iOS16"
STATE_OS = "iOS18"
DETECTORS = ("yolov5", "yolov8", "ssd")
MAX_ENUMERATED_SHAPES = 128
_MAX_SIZE = 2**31 - 1

T = TypeVar("T")


@dataclass(frozen=True)
class ImageInput:
    """An input fed with an image, from which the network wants `(pixels * scale - mean) / std`.

    `mean` and `std` hold one number, or one a channel in the order of `color`. An input with one
    channel is greyscale whatever `color` says. `scale` defaults to 1/255, or to 1 for a network
    that takes integers. With none of the three, the network's first norms must confirm that.
    """

    scale: float | None = None
    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None
    color: Literal["RGB", "BGR"] = "RGB"

    def __post_init__(self) -> None:
        if self.color not in ("RGB", "BGR"):
            raise NormfoldError(f"The colour order must be RGB or BGR, got {self.color!r}.")
        for name in ("mean", "std"):
            if isinstance(number := getattr(self, name), numbers.Real):
                object.__setattr__(self, name, (number,))
        if not all(map(math.isfinite, (self.scale or 0, *self.shift, *self.deviation))):
            raise NormfoldError("An image's scale, mean and std must be finite.")
        if 0 in (self.scale, *self.deviation):
            raise NormfoldError("An image's scale and std cannot be 0.")

    @property
    def shift(self) -> Sequence[float]:
        return (0.0,) if self.mean is None else self.mean

    @property
    def deviation(self) -> Sequence[float]:
        return (1.0,) if self.std is None else self.std


@dataclass(frozen=True)
class SizeRange:
    """Any size from `low` to `high`. Core ML prepares itself for `default`, or else `low`."""

    low: int
    high: int
    default: int | None = None

    def __post_init__(self) -> None:
        if not 1 <= self.low <= self.usual <= self.high <= _MAX_SIZE:
            raise NormfoldError(
                f"A range of sizes needs 1 <= low <= default <= high < 2^31, got low {self.low}, "
                f"default {self.usual}, high {self.high}."
            )

    @property
    def usual(self) -> int:
        return self.low if self.default is None else self.default


@dataclass(frozen=True)
class CoreMLOptions:
    """Mappings are keyed by input name; "" stands for the input of a model that has only one.

    The first of an input's `enumerated` shapes is its default. An image's shapes may have their
    channels first or last. A source that is a package keeps its own `minimum_os` and flexible
    shapes unless others are given; for any other source `minimum_os` defaults to iOS16.

    `detector` is the family of a network that is to become a detector of `classes`, with an image
    as its input. The two thresholds are the defaults that such a package gets.

    `state` gives, for each input that is to be Core ML state, the output that holds its next
    value. It raises the default `minimum_os` to iOS18.
    """

    images: Mapping[str, ImageInput] = field(default_factory=dict)
    classes: Sequence[str] | Sequence[int] | None = None
    enumerated: Mapping[str, Sequence[Sequence[int]]] = field(default_factory=dict)
    ranges: Mapping[str, Sequence[int | SizeRange]] = field(default_factory=dict)
    minimum_os: str | None = None
    detector: str | None = None
    iou_threshold: float | None = None
    confidence_threshold: float | None = None
    state: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.minimum_os is not None and self.minimum_os not in SPECIFICATION_VERSIONS:
            raise NormfoldError(
                f"The minimum OS must be one of {', '.join(SPECIFICATION_VERSIONS)}, "
                f"got {self.minimum_os!r}."
            )
        if self.state and self.version < SPECIFICATION_VERSIONS[STATE_OS]:
            raise NormfoldError(
                f"A package with state needs iOS18 or macOS15, but the minimum OS is given as "
                f"{self.minimum_os}. Raise --minimum-os, or leave it out."
            )
        if self.classes is not None:  # Frozen, but an array of names should do as well as a list.
            object.__setattr__(self, "classes", _class_list(self.classes))
        if self.detector is not None and self.detector not in DETECTORS:
            raise NormfoldError(
                f"The detector must be one of {', '.join(DETECTORS)}, got {self.detector!r}."
            )
        if self.detector is not None and not self.classes:
            raise NormfoldError("--detector needs --classes, a file with one class name a line.")
        if self.enumerated and self.ranges:
            raise NormfoldError(
                "Core ML cannot mix enumerated and ranged shapes; give --enumerate or --range."
            )
        for shapes in self.enumerated.values():
            if not 2 <= len(set(map(tuple, shapes))) <= len(shapes) <= MAX_ENUMERATED_SHAPES:
                raise NormfoldError(
                    f"--enumerate needs 2 to {MAX_ENUMERATED_SHAPES} different shapes for an "
                    "input, one a flag. For a single shape, use --shape."
                )
            if len({len(shape) for shape in shapes}) > 1:
                raise NormfoldError("The enumerated shapes of an input must all have one rank.")
            if not all(1 <= size <= _MAX_SIZE for shape in shapes for size in shape):
                raise NormfoldError("Enumerated sizes must be at least 1 and below 2^31.")
        if len(self.enumerated) > 1 and self.version < SPECIFICATION_VERSIONS["iOS18"]:
            raise NormfoldError(
                "Before iOS 18 only one input can have enumerated shapes; "
                "give --minimum-os iOS18, or use --range."
            )
        if len({len(shapes) for shapes in self.enumerated.values()}) > 1:
            raise NormfoldError(
                "Core ML pairs the enumerated shapes of its inputs by position, "
                "so give each input the same number."
            )

    @property
    def version(self) -> int:
        """The version of Core ML's file format that the minimum OS reads."""
        return SPECIFICATION_VERSIONS[self.minimum_os or (STATE_OS if self.state else DEFAULT_OS)]

    def _as_saved(self, name: str, shape: Sequence[T], inputs: Sequence[str]) -> tuple[T, ...]:
        """Core ML has an image's channels first."""
        sizes = [n.low if isinstance(n, SizeRange) and n.low == n.high else n for n in shape]
        if name in by_input(self.images, inputs, "--image") and is_channels_last(sizes):
            return tuple(shape[axis] for axis in (0, 3, 1, 2))
        return tuple(shape)

    def enumerated_shapes(self, inputs: Sequence[str]) -> dict[str, list[tuple[int, ...]]]:
        return {
            name: [self._as_saved(name, shape, inputs) for shape in shapes]
            for name, shapes in by_input(self.enumerated, inputs, "--enumerate").items()
        }

    def bounds(self) -> dict[str, list[SizeRange]]:
        """The bounds of each flexible input's sizes, under the names and on the axes given."""
        bounds = {
            name: [size if isinstance(size, SizeRange) else SizeRange(size, size) for size in shape]
            for name, shape in self.ranges.items()
        }
        for name, shapes in self.enumerated.items():
            sizes = zip(*shapes, strict=True)
            bounds[name] = [SizeRange(min(axis), max(axis), axis[0]) for axis in sizes]
        return bounds

    def size_ranges(self, inputs: Sequence[str]) -> dict[str, list[SizeRange]]:
        """The same under the model's own names, on the axes of the saved file."""
        given = by_input(self.bounds(), inputs, "--enumerate" if self.enumerated else "--range")
        return {name: list(self._as_saved(name, sizes, inputs)) for name, sizes in given.items()}


def _class_list(classes: Sequence[Any]) -> list[str] | list[int]:
    if isinstance(classes, str | os.PathLike):
        raise NormfoldError(f"classes takes the names themselves, not a path such as '{classes}'.")
    if all(isinstance(name, numbers.Integral) for name in classes):
        return list(map(int, classes))
    return list(map(str, classes))


def is_channels_last(shape: Sequence[object] | None) -> bool:
    if shape is None or len(shape) != 4:
        return False
    return shape[1] != 3 and (shape[3] == 3 or shape[3] == 1 != shape[1])


def by_input(given: Mapping[str, T], inputs: Sequence[str], flag: str) -> dict[str, T]:
    """An option's values under the model's own input names."""
    known = ", ".join(f"'{name}'" for name in inputs)
    if "" in given and len(inputs) != 1:
        raise NormfoldError(f"The model's inputs are {known}; tell {flag} which one is meant.")
    named = {name or inputs[0]: value for name, value in given.items()}
    if unknown := [name for name in named if name not in inputs]:
        raise NormfoldError(f"{flag} names '{unknown[0]}', but the model's inputs are {known}.")
    if len(named) < len(given):
        raise NormfoldError(f"{flag} is given both with and without the name {known}; keep one.")
    return named
