"""`run -o OUT.png`: a model's output as a picture or a mask."""

import colorsys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from normfold.converter.passes.interface.results import class_axis
from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.base.files import check_output
from normfold.runtime.base.types import Array, Tensors
from normfold.runtime.graph.interface import TensorSpec

_GOLDEN_TURN = 0.618034  # Hues this far apart stay distinct however many there are.


@dataclass
class Album:
    """The first sample's picture is the output itself; the others lie beside it, numbered from 2.

    `read` are the files that none of them may replace.
    """

    output: Path
    draft: Path
    read: Sequence[Path]
    count: int = 0

    def add(self, pictures: Iterable[Image.Image]) -> None:
        for picture in pictures:
            self.count += 1
            stem = self.output.stem + (f"-{self.count}" if self.count > 1 else "")
            if (path := self.output.with_stem(stem)).exists():
                check_output(path, self.read)
            picture.save(self.draft.with_stem(stem), "PNG")


def colour(number: int) -> tuple[int, int, int]:
    red, green, blue = colorsys.hsv_to_rgb((1 / 3 + number * _GOLDEN_TURN) % 1, 0.7, 1)
    return round(255 * red), round(255 * green), round(255 * blue)


def output_pictures(
    outputs: Tensors, specs: Sequence[TensorSpec], masks: Sequence[str], classes: int | None
) -> Iterator[Image.Image]:
    """Of one run: from the first image output, or else the first that gives each pixel a class."""
    for spec in sorted(specs, key=lambda spec: spec.image is None):
        array = outputs[spec.name]
        if spec.image is not None and spec.name not in masks:
            planes = array.reshape(-1, *array.shape[-3:])
            planes = planes[:, ::-1] if spec.image.layout == "BGR" else planes
            pixels = np.moveaxis(np.rint(planes.clip(0, 255)).astype(np.uint8), 1, -1)
            return (
                Image.fromarray(rows[..., 0] if len(planes[0]) == 1 else rows) for rows in pixels
            )
        if (numbers := class_numbers(array, spec.name in masks, classes)) is not None:
            return map(_mask, numbers.reshape(-1, *numbers.shape[-2:]))
    raise NormfoldError(
        f"No output is an image or a mask: {'; '.join(map(str, specs))}. Convert with "
        "--image-output, give --classes for a mask, or save a .npz."
    )


def class_numbers(array: Array, is_mask: bool, classes: int | None) -> Array | None:
    """The class of each pixel; None for an output that has no such thing."""
    if is_mask or array.dtype.kind in "iub":
        return array if array.ndim >= 2 and min(array.shape[-2:]) > 1 else None
    axis = class_axis(TensorSpec("", array.dtype, array.shape), classes)
    if (
        array.ndim != 4
        or axis is None
        or (classes is None and 3 in (array.shape[1], array.shape[3]))
    ):
        return None  # Three channels with no class names are more likely colours.
    return np.asarray(array.argmax(axis))


def _mask(numbers: Array) -> Image.Image:
    """Each pixel's value is its class, and the palette shows class 0 as black."""
    if numbers.min() < 0 or numbers.max() > 255:
        raise NormfoldError("A mask in a .png holds the classes 0 to 255; save a .npz.")
    image = Image.fromarray(numbers.astype(np.uint8))
    image.putpalette([0, 0, 0, *(level for number in range(1, 256) for level in colour(number))])
    return image
