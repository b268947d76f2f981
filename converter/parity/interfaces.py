"""Matching the inputs and outputs of two models, and feeding both the same thing."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.base.types import Array, Rows, Samples, Tensors
from normfold.runtime.graph.interface import ImageSpec, TensorSpec, input_specs, output_specs
from normfold.runtime.samples.fitting import channel_axis
from normfold.runtime.samples.folders import is_image
from normfold.runtime.samples.options import ImageOptions
from normfold.runtime.samples.read import SampleSource, read_samples, row_names
from normfold.runtime.samples.rows import LazyRows

Pairs = list[tuple[TensorSpec, TensorSpec | None]]


def in_layout_of(spec: TensorSpec, other: TensorSpec) -> tuple[int | str | None, ...] | None:
    """The other's shape, with its channels where `spec` has them: an image has them first."""
    if (shape := other.shape) is None or len(shape) < 3:
        return shape
    if other.image is not None and channel_axis(spec) == -1:
        return (*shape[:-3], *shape[-2:], shape[-3])
    if spec.image is not None and channel_axis(other) == -1:
        return (*shape[:-3], shape[-1], *shape[-3:-1])
    return shape


def _compatible(a: TensorSpec, b: TensorSpec) -> bool:
    """Whether one array could have both shapes, leading axes of one or of free size aside."""
    if a.shape is None or (theirs := in_layout_of(a, b)) is None:
        return True
    short, long = sorted((a.shape, theirs), key=len)
    short = (1,) * (len(long) - len(short)) + short
    agree = all(
        x == y or not (isinstance(x, int) and isinstance(y, int))
        for x, y in zip(short[1:], long[1:], strict=True)
    )
    return agree or [n for n in a.shape if n != 1] == [n for n in theirs if n != 1]


def _pair(reference: Sequence[TensorSpec], candidate: Sequence[TensorSpec]) -> Pairs:
    """By name, else by position among those of a fitting shape, else the only two left."""
    partners: dict[str, TensorSpec] = {}
    rules: tuple[Callable[[TensorSpec, TensorSpec], bool], ...] = (
        lambda a, b: a.name == b.name,
        lambda a, b: a.name == b.alias or b.name == a.alias,
        _compatible,
        lambda a, b: len(reference) == len(candidate) == len(partners) + 1,
    )
    for fitting in rules:
        for spec in (spec for spec in reference if spec.name not in partners):
            taken = {other.name for other in partners.values()}
            options = [c for c in candidate if c.name not in taken and fitting(spec, c)]
            if options:
                partners[spec.name] = options[0]
    return [(spec, partners.get(spec.name)) for spec in reference]


@dataclass(frozen=True)
class Interfaces:
    """Pairs of the reference's inputs and outputs with the candidate's."""

    inputs: Pairs
    outputs: Pairs

    def read(self, inputs: SampleSource, images: ImageOptions | None) -> Samples:
        """Samples for the reference. Pixels get the preprocessing of the candidate's image input,
        unless `images` gives another."""
        specs, images = [spec for spec, _ in self.inputs], images or ImageOptions()
        wanted = [
            other.image for spec, other in self.inputs if other and other.image and not spec.image
        ]
        if images.normalises or not wanted:
            return read_samples(inputs, specs, images)
        pixels = ImageOptions(images.resize, scale=1.0)
        samples = read_samples(inputs, specs, pixels)
        if wanted[0].layout == "BGR" and any(map(is_image, row_names(samples) or ())):
            samples = read_samples(inputs, specs, replace(pixels, bgr=True))
        return self._mapped(samples, 0)

    def reference_shapes(self, shapes: Mapping[str, Sequence[int]]) -> dict[str, tuple[Any, ...]]:
        """Shapes of the candidate's inputs, as the reference takes them."""
        return {
            spec.name: in_layout_of(spec, replace(other, shape=tuple(shapes[other.name]))) or ()
            for spec, other in self.inputs
            if other is not None and other.name in shapes
        }

    def for_candidate(self, samples: Samples) -> Samples:
        """The samples for a candidate whose inputs differ only in being images."""
        return self._mapped(samples, 1)

    def _mapped(self, samples: Samples, side: int) -> Samples:
        def mapped(spec: TensorSpec, other: TensorSpec | None) -> Rows:
            rows = samples[spec.name]
            if other is None or other.image is None or spec.image is not None:
                return rows
            shape = _both(rows[:1], spec, other)[side].shape[1:]
            dtype = (spec, other)[side].dtype
            return LazyRows(
                (rows.shape[0], *shape), dtype, lambda i: _both(rows[i], spec, other)[side]
            )

        return {spec.name: mapped(spec, other) for spec, other in self.inputs}

    def feeds(self, given: Tensors) -> tuple[dict[str, Array], dict[str, Array]]:
        """One run's samples, as the reference and as the candidate take them."""
        ours, theirs = dict(given), {}
        for spec, other in self.inputs:
            if other is not None:
                ours[spec.name], array = _both(given[spec.name], spec, other)
                theirs[other.name] = _reshaped(array, other)
        return ours, theirs


def match_interfaces(reference: ir.Model, candidate: ir.Model) -> Interfaces:
    ours, theirs = input_specs(reference), input_specs(candidate)
    inputs = _pair(ours, theirs)
    fed = {other.name for spec, other in inputs if other and _compatible(spec, other)}
    if unfed := [spec for spec in theirs if spec.name not in fed]:
        raise NormfoldError(
            f"The models take different inputs: nothing fits the candidate's '{unfed[0]}' among "
            f"the reference's ({'; '.join(map(str, ours))})."
        )
    return Interfaces(inputs, _pair(output_specs(reference), output_specs(candidate)))


def _both(array: Array, spec: TensorSpec, other: TensorSpec) -> tuple[Array, Array]:
    ours = theirs = array
    if (image := spec.image or other.image) is not None:
        if channel_axis(spec) == -1:
            array = np.moveaxis(array, -1, -3)
        pixels = _pixels(array, image, tensors_too=spec.image is None)
        ours, theirs = _seen_by(spec, pixels, image), _seen_by(other, pixels, image)
    return ours.astype(spec.dtype, copy=False), theirs.astype(other.dtype, copy=False)


def _per_channel(values: tuple[float, ...]) -> Array:
    return np.reshape(values, (-1, 1, 1))


def _pixels(array: Array, image: ImageSpec, tensors_too: bool) -> Array:
    """Whole pixel values; for a tensor that is already preprocessed, those that come nearest."""
    whole = (array == np.rint(array)).all() and array.min() >= 0 and 1 < array.max() <= 255
    if tensors_too and not whole:
        scale = _per_channel(image.scale)
        array = (array - _per_channel(image.bias)) / np.where(scale == 0, 1, scale)
    return np.clip(np.rint(array), 0, 255)


def _seen_by(spec: TensorSpec, pixels: Array, image: ImageSpec) -> Array:
    if spec.image is None:
        tensor: Array = pixels * _per_channel(image.scale) + _per_channel(image.bias)
        return np.moveaxis(tensor, -3, channel_axis(spec))
    return pixels if spec.image.layout == image.layout else np.flip(pixels, -3)


def _reshaped(array: Array, spec: TensorSpec) -> Array:
    """Allow for axes of size one that only one of the models has."""
    if spec.shape is None or array.ndim == len(spec.shape):
        return array
    sizes = [size if isinstance(size, int) else -1 for size in spec.shape]
    if -1 not in sizes and array.size == np.prod(sizes):
        return array.reshape(sizes)
    if -1 not in sizes[1:] and array.ndim < len(sizes):
        return array.reshape(-1, *sizes[1:])
    return array.reshape((1,) * (len(sizes) - array.ndim) + array.shape)
