"""Between pixels and the tensors that preprocessing makes of them."""

from collections.abc import Sequence

import numpy as np

from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.base.types import Array, Rows
from normfold.runtime.graph.interface import ImageSpec, TensorSpec
from normfold.runtime.samples.fitting import channel_axis
from normfold.runtime.samples.options import ImageOptions

PICTURES = 8
"""How many pictures stand for all."""

_OVERSHOOT = 32  # Of a pixel value: bicubic resizing rings a little beyond black and white.
_FEW_LEVELS = 4  # Pictures that span fewer pixel values were not made by this preprocessing.


def picture_channels(spec: TensorSpec) -> int | None:
    """1 or 3 for an input that could take a picture."""
    if spec.shape is None or len(spec.shape) != 4:
        return None
    size = spec.shape[channel_axis(spec)]
    sides = spec.shape[-3:-1] if channel_axis(spec) == -1 else spec.shape[-2:]
    return size if size in (1, 3) and isinstance(size, int) and 1 not in sides else None


def image_spec(flags: ImageOptions, channels: int, usual_scale: float = 1 / 255) -> ImageSpec:
    """The flags as the scale and bias of each channel."""
    mean, std = flags.mean or (0.0,), flags.std or (1.0,)
    if not {len(mean), len(std)} <= {1, channels}:
        raise NormfoldError(f"--mean and --std take one number, or one for each of {channels}.")
    deviation = np.broadcast_to(std, channels)
    scale, bias = (flags.scale or usual_scale) / deviation, 0.0 - np.asarray(mean) / deviation
    return ImageSpec(
        "GRAYSCALE" if channels == 1 else "BGR" if flags.bgr else "RGB",
        tuple(scale.tolist()),
        tuple(bias.tolist()),
    )


def preprocessed(pixels: Array, image: ImageSpec) -> Array:
    """Of pixels whose channels come first, in the order of the image's layout."""
    return np.asarray(pixels * _per_channel(image.scale) + _per_channel(image.bias))


def as_pixels(tensor: Array, image: ImageSpec) -> Array:
    """The inverse of `preprocessed`, neither rounded nor clipped."""
    scale = _per_channel(image.scale)
    return np.asarray((tensor - _per_channel(image.bias)) / np.where(scale == 0, 1, scale))


def _per_channel(values: Sequence[float]) -> Array:
    return np.reshape(values, (-1, 1, 1))


def same_preprocessing(a: ImageSpec, b: ImageSpec) -> bool:
    """To within a quarter of a pixel value, at black and at white."""
    ends = np.array([0, 255])
    return a.layout == b.layout and bool(
        abs(as_pixels(preprocessed(ends, a), b) - ends).max() < 0.25
    )


def describe_preprocessing(image: ImageSpec) -> str:
    """Such as "RGB from -1 to 1"."""
    black, white = (
        dict.fromkeys(f"{number:.3g}" for number in preprocessed(np.array([end]), image).ravel())
        for end in (0, 255)
    )
    return f"{image.layout} from {','.join(black)} to {','.join(white)}"


def some_pictures(rows: Rows, spec: TensorSpec) -> Array:
    """A few of an input's samples, spread over them all, with their channels first."""
    picked = np.unique(np.linspace(0, rows.shape[0] - 1, PICTURES).astype(int))
    pixels = np.moveaxis(rows[picked], channel_axis(spec), -3)
    return np.asarray(pixels.reshape(-1, *pixels.shape[-3:]))


def pixel_misfit(pictures: Array) -> str | None:
    """What shows that preprocessed samples cannot have come from these pixels."""
    low, high = np.quantile(pictures, [0.001, 0.999])
    faint = 0 < pictures.max() - pictures.min() < _FEW_LEVELS and (pictures % 1).any()
    if low < -_OVERSHOOT or high > 255 + _OVERSHOOT or faint:
        return f"the samples would be pixels from {pictures.min():.3g} to {pictures.max():.3g}"
    return None
