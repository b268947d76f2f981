"""Pictures with the statistics of photographs, for when the user gives none."""

import numpy as np

from normfold.runtime.base.types import Array

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)

# Brightness, then blue against red and green against both: a photograph's principal components,
# each scaled by its deviation.
_COLOURS = np.array([[0.577, 0.577, 0.577], [0.707, 0, -0.707], [0.408, -0.816, 0.408]])
_COLOUR_DEVIATIONS = np.sqrt([0.2175, 0.0188, 0.0045])

# Chosen so that nine trained networks' first norms score these pictures as they score photographs.
_FALL_OFF = 1.25  # Amplitude goes with frequency to minus this power.
_TONE = 0.3  # The share of the variance that lies between pictures rather than within one.
_CONTRAST = 1.2  # Makes up for clipping.


def photo_like(count: int, channels: int, height: int, width: int, seed: int = 0) -> Array:
    """Whole pixels from 0 to 255, channels first, with photographs' mean, deviation, colours and
    spectrum. `channels` is 1, or 3 in the order red, green, blue."""
    rng = np.random.default_rng(seed)
    frequency = np.hypot(np.fft.fftfreq(height)[:, None], np.fft.rfftfreq(width))
    frequency[0, 0] = np.inf
    spectrum = np.fft.rfft2(rng.standard_normal((count, channels, height, width), np.float32))
    detail = np.fft.irfft2(spectrum / (frequency**_FALL_OFF).astype(np.float32), (height, width))
    tone = rng.standard_normal((count, channels, 1, 1))
    planes = np.sqrt(1 - _TONE) * _standardised(detail) + np.sqrt(_TONE) * _standardised(tone)
    if channels == 3:
        planes = np.einsum("nkhw,kc->nchw", planes, _COLOURS * _COLOUR_DEVIATIONS[:, None])
    mean, std = (np.reshape(v[:channels], (-1, 1, 1)) for v in (IMAGENET_MEAN, IMAGENET_STD))
    pixels = 255 * (mean + _CONTRAST * std * _standardised(planes))
    return np.asarray(np.clip(np.rint(pixels), 0, 255), np.float32)


def _standardised(planes: Array) -> Array:
    centred = planes - planes.mean(axis=(0, 2, 3), keepdims=True)
    return np.asarray(centred / np.maximum(centred.std(axis=(0, 2, 3), keepdims=True), 1e-12))
