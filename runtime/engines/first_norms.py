"""Asking a network's first norms how its pictures were preprocessed.

A norm's mean and variance describe the training data. The right preprocessing makes pictures
reproduce them, and a wrong one does not.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import onnx_ir as ir

from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.base.types import Array, Runner
from normfold.runtime.engines.ort import exact_runner
from normfold.runtime.graph.interface import ImageSpec, TensorSpec, input_specs
from normfold.runtime.graph.norms import in_training_mode, read_epsilon
from normfold.runtime.graph.values import constant, is_read, op, origin
from normfold.runtime.graph.walk import backward_slice, reads
from normfold.runtime.samples.batching import fixed_rows
from normfold.runtime.samples.fitting import channel_axis
from normfold.runtime.samples.options import ImageOptions
from normfold.runtime.samples.photos import IMAGENET_MEAN, IMAGENET_STD, photo_like
from normfold.runtime.samples.pixels import (
    PICTURES,
    as_pixels,
    image_spec,
    picture_channels,
    preprocessed,
)

_FREE_SIDE = 128  # A multiple of any usual stride.

# In trained networks the true preprocessing scores 0.03 to 0.7, and 0 to 1 in place of it at least
# 2.7 times as much.
_NOISE = 0.15  # What eight photographs score under the true one; a lower best is luck.
_TELLING = 0.7  # If the best scores worse, the training data was unlike photographs.
_PLAUSIBLE = 1.0
_TIE, _MARGIN, _GROSS_MARGIN = 1.25, 2, 10  # Times the best score.

USUAL = {
    "0 to 1": ImageOptions(scale=1 / 255),
    "-1 to 1": ImageOptions(scale=1 / 255, mean=(0.5,), std=(0.5,)),
    "ImageNet's": ImageOptions(scale=1 / 255, mean=IMAGENET_MEAN, std=IMAGENET_STD),
    "bytes": ImageOptions(scale=1),
    "Caffe's": ImageOptions(scale=1, mean=(103.94, 116.78, 123.68), bgr=True),
}
_USUAL_GREY = USUAL | {
    "ImageNet's": ImageOptions(scale=1 / 255, mean=(0.449,), std=(0.226,)),
    "Caffe's": ImageOptions(scale=1, mean=(114.8,)),
}


def usual_preprocessing(channels: int) -> dict[str, ImageOptions]:
    return USUAL if channels == 3 else _USUAL_GREY


@dataclass(frozen=True)
class Fit:
    """A usual preprocessing, and its distance from the norms' statistics: 0 is a perfect fit."""

    name: str
    flags: str
    score: float


@dataclass(frozen=True)
class Opinion:
    """What the first norms say of one preprocessing."""

    score: float
    fits: list[Fit]
    """The usual ones, best first."""

    @property
    def ratio(self) -> float:
        return self.score / max(self.fits[0].score, _NOISE)

    @property
    def plausible(self) -> bool:
        return self.score <= _PLAUSIBLE and self.ratio <= _MARGIN

    @property
    def agrees(self) -> bool:
        return self.plausible and self.ratio <= _TIE

    @property
    def contradicts(self) -> bool:
        return self.rules_out or (self.fits[0].score <= _TELLING and self.ratio > _MARGIN)

    @property
    def rules_out(self) -> bool:
        return self.ratio > _GROSS_MARGIN

    @property
    def advice(self) -> str:
        flags = " or ".join(fit.flags for fit in _fitting(self.fits) or self.fits[:1])
        return (
            f"it scores {self.score:.2g} where the best, {self.fits[0].score:.2g}, is for {flags}"
        )


def _fitting(fits: list[Fit]) -> list[Fit]:
    return [fit for fit in fits if Opinion(fit.score, fits).agrees]


def as_flags(flags: ImageOptions) -> str:
    words = ["--scale", "1/255" if flags.scale == 1 / 255 else f"{flags.scale:g}"]
    for flag, numbers in (("--mean", flags.mean), ("--std", flags.std)):
        words += [flag, ",".join(f"{number:g}" for number in numbers)] if numbers else []
    return " ".join(words + (["--bgr"] if flags.bgr else []))


@dataclass(frozen=True)
class _Norm:
    tensor: str
    mean: Array
    deviation: Array
    epsilon: float


@dataclass(frozen=True)
class _FirstNorms:
    """The norms that a picture reaches first, and the part of the network before them."""

    spec: TensorSpec
    channels: int
    norms: list[_Norm]
    run: Runner

    @cached_property
    def pictures(self) -> Array:
        shape = self.spec.shape or ()
        sides = shape[-3:-1] if channel_axis(self.spec) == -1 else shape[-2:]
        height, width = (side if isinstance(side, int) else _FREE_SIDE for side in sides)
        return photo_like(PICTURES, self.channels, height, width)

    def score(self, image: ImageSpec, pictures: Array) -> float:
        """The median channel's shift in deviations, plus the log of its change of deviation."""
        tensor = preprocessed(pictures[:, ::-1] if image.layout == "BGR" else pictures, image)
        if self.spec.image is not None:  # The model will apply its own.
            tensor = as_pixels(tensor, self.spec.image)
        tensor = np.moveaxis(tensor, -3, channel_axis(self.spec)).astype(self.spec.dtype, order="C")
        rows, sums = fixed_rows(self.spec) or 1, [np.zeros(())] * len(self.norms)
        starts = range(0, len(tensor), rows)
        for start in starts:
            found = self.run({self.spec.name: tensor[(start + np.arange(rows)) % len(tensor)]})
            for index, norm in enumerate(self.norms):
                x = np.moveaxis(found[norm.tensor], 1, 0).reshape(len(norm.mean), -1)
                x = x - norm.mean[:, None].astype(x.dtype)
                sums[index] = sums[index] + [x.mean(axis=1), np.einsum("ij,ij->i", x, x) / len(x.T)]
        distances = []
        for norm, (shift, square) in zip(self.norms, (s / len(starts) for s in sums), strict=True):
            deviation = np.sqrt(np.maximum(square - shift**2, 0) + norm.epsilon)
            distance = np.abs(shift) / norm.deviation + np.abs(np.log(deviation / norm.deviation))
            distances.append(distance[norm.deviation**2 > 2 * norm.epsilon])  # The rest are dead.
        return float(np.median(np.nan_to_num(np.concatenate(distances), nan=np.inf)))

    def fits(self, pictures: Array) -> list[Fit]:
        """The usual preprocessings, best first."""
        fits = [
            Fit(name, as_flags(flags), self.score(image_spec(flags, self.channels), pictures))
            for name, flags in usual_preprocessing(self.channels).items()
        ]
        return sorted(fits, key=lambda fit: fit.score)

    def opinion(self, image: ImageSpec, samples: Array | None) -> Opinion:
        """The user's pictures, in the image's colour order, may clear a preprocessing but never
        convict it, since they may be shifted from the training data."""
        usual = Opinion(self.score(image, self.pictures), self.fits(self.pictures))
        if samples is None or usual.agrees:
            return usual
        samples = samples[:, ::-1] if image.layout == "BGR" else samples
        own = Opinion(self.score(image, samples), self.fits(samples))
        return own if own.ratio <= _TIE else usual


def ask_norms(
    model: ir.Model, name: str, image: ImageSpec, samples: Array | None = None
) -> Opinion | None:
    """None where the named input has no norms to ask."""
    try:
        norms = _first_norms(model, name)
        return None if norms is None else norms.opinion(image, samples)
    except NormfoldError:  # The network cannot take a picture of our size, or cannot be run.
        return None


def usual_fits(model: ir.Model, name: str) -> list[Fit] | None:
    """The usual preprocessings that the named input's norms agree with; None if it has none."""
    try:
        norms = _first_norms(model, name)
        return None if norms is None else _fitting(norms.fits(norms.pictures))
    except NormfoldError:
        return None


def has_norms(model: ir.Model) -> bool:
    return any(op(node) == "BatchNormalization" for node in model.graph)


def _first_norms(model: ir.Model, name: str) -> _FirstNorms | None:
    """None where the input takes no picture, or reaches no trained norm by itself."""
    spec = next(spec for spec in input_specs(model) if spec.name == name)
    if not has_norms(model):
        return None
    if (channels := picture_channels(spec)) is None or spec.dtype.kind != "f":
        return None
    model = model.clone()
    graph = model.graph
    [start] = (value for value in graph.inputs if value.name == name)
    reached, beyond, found = {start}, {v for v in graph.inputs if v is not start}, {}
    for node in graph:
        if not beyond.isdisjoint(sources := reads(node)):
            beyond.update(node.outputs)
        elif not reached.isdisjoint(sources):
            is_norm = op(node) == "BatchNormalization"
            (beyond if is_norm else reached).update(node.outputs)
            if is_norm and (norm := _trained_norm(node)) is not None:
                found[sources[0]] = norm
    if not found:
        return None
    needed = set(backward_slice(list(graph), found))
    graph.outputs[:], graph.inputs[:] = list(found), [start]
    graph.remove([node for node in graph if node not in needed], safe=True)
    for key in [key for key, value in graph.initializers.items() if not is_read(value)]:
        del graph.initializers[key]
    return _FirstNorms(spec, channels, list(found.values()), exact_runner(model))


def _trained_norm(node: ir.Node) -> _Norm | None:
    mean, variance = (constant(origin(value, ("Identity", "Cast"))) for value in node.inputs[3:5])
    if mean is None or variance is None or in_training_mode(node) or mean.ndim != 1:
        return None
    epsilon = max(read_epsilon(node), 1e-30)
    untrained = not mean.any() and (variance == 1).all()
    if untrained or not (variance > epsilon).any():
        return None
    deviation = np.sqrt(np.maximum(variance.astype(np.float64), 0) + epsilon)
    return _Norm(str(node.inputs[0] and node.inputs[0].name), mean, deviation, epsilon)
