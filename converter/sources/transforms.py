"""Finding out what a library's preprocessing does, by giving it pictures.

Each library, and each family of models in it, words its resize and crop differently. What comes
out of them is the same few things, and is checked against our own reading of an image.
"""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import Image

from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.base.types import Array
from normfold.runtime.graph.interface import INTERPOLATIONS, ImageRecipe
from normfold.runtime.samples.images import framed
from normfold.runtime.samples.photos import photo_like

_HEIGHT, _WIDTH = 512, 768
_MOST_DIFFERENCE = 2.5  # Mean, in pixel values: a crop one pixel aside gives about that.


def read_recipe(transform: Callable[[Any], Array]) -> tuple[ImageRecipe, tuple[int, ...]]:
    """The recipe, and the channels, height and width that it makes."""
    black, white, red = (
        transform(Image.new("RGB", (_WIDTH, _HEIGHT), colour)).astype(np.float64)
        for colour in ("black", "white", "red")
    )
    bias, span = black.mean(axis=(1, 2)), (white - black).mean(axis=(1, 2))
    bgr = len(span) == 3 and (red - black)[2].mean() > (red - black)[0].mean()

    def seen(picture: Image.Image) -> Array:
        pixels = 255 * (transform(picture) - black) / (white - black)
        return np.moveaxis(pixels[::-1] if bgr else pixels, 0, -1)

    height, width = black.shape[1:]
    across, down = (_resized_length(seen(_ramp(axis)).mean(axis=(1 - axis, 2))) for axis in (1, 0))
    colours = photo_like(1, 3, _HEIGHT, _WIDTH)[0].transpose(1, 2, 0).astype(np.uint8)
    photo = Image.fromarray(colours).convert("RGB" if len(span) == 3 else "L")
    wanted, keeps_shape = seen(photo.convert("RGB")), abs(across / down - _WIDTH / _HEIGHT) < 0.05
    differences = {}
    for step, interpolation in itertools.product((0, -1, 1), INTERPOLATIONS):
        sides = max(down + step, height), max(across + step, width)
        resize = sides[0] if keeps_shape else sides
        ours = np.atleast_3d(framed(photo, height, width, resize, interpolation, "the picture"))
        differences[resize, interpolation] = np.abs(ours - wanted).mean()
    best = min(differences, key=differences.__getitem__)
    if not differences[best] < _MOST_DIFFERENCE:
        raise NormfoldError(
            "The model's preprocessing is more than a resize, a crop about the centre and a "
            "scaling. Load it in Python, and give normfold.convert the module."
        )
    mean, std = (tuple(float(f"{n:.6g}") for n in numbers) for numbers in (-bias / span, 1 / span))
    return ImageRecipe(*best, 1 / 255, mean, std, bool(bgr)), black.shape


def _ramp(axis: int) -> Image.Image:
    """From black to white along one axis."""
    length = (_HEIGHT, _WIDTH)[axis]
    line = np.rint(255 * (np.arange(length) + 0.5) / length).astype(np.uint8)
    plane = np.broadcast_to(line if axis else line[:, None], (_HEIGHT, _WIDTH))
    return Image.fromarray(plane).convert("RGB")


def _resized_length(line: Array) -> int:
    """The length that a ramp had before it was cropped, from how steep it is."""
    slope = np.polyfit(np.arange(len(line)), line, 1)[0]
    return round(255 / max(slope, 255 / 2**14))
