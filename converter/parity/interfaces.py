"""Matching the inputs and outputs of two models, and feeding both the same thing."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir

from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.base.types import Array, Rows, Samples, Tensors
from normfold.runtime.graph.interface import ImageSpec, TensorSpec, input_specs, output_specs
from normfold.runtime.samples.fitting import channel_axis
from normfold.runtime.samples.options import ImageOptions
from normfold.runtime.samples.pixels import as_pixels, image_spec, preprocessed
from normfold.runtime.samples.read import SampleSource, are_pictures, read_samples
from normfold.runtime.samples.rows import LazyRows

_SCANNED = 8  # Samples that tell whether an array holds pixels.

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


def _pair(
    reference: Sequence[TensorSpec], candidate: Sequence[TensorSpec], given: Mapping[str, str]
) -> tuple[Pairs, set[str]]:
    """As given, else by name, else by position among those of a fitting shape, else the only two
    left. Also returns the reference's names that only their position paired."""
    partners: dict[str, TensorSpec] = {}
    guessed: set[str] = set()
    rules: tuple[Callable[[TensorSpec, TensorSpec], bool], ...] = (
        lambda a, b: given.get(a.name, given.get(a.alias or a.name, "")) in (b.name, b.alias),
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
                guessed |= {spec.name} if fitting is _compatible else set()
    return [(spec, partners.get(spec.name)) for spec in reference], guessed


@dataclass(frozen=True)
class Interfaces:
    """Pairs of the reference's inputs and outputs with the candidate's.

    Where either model takes an image, samples for that input are pixels, on the reference's axes
    and in the colour order of its entry in `images`. If one model takes a tensor instead, that
    entry makes it: by the user's flags for the inputs in `flagged`, else as the other model does.
    """

    inputs: Pairs
    outputs: Pairs
    images: Mapping[str, ImageSpec]
    flagged: frozenset[str]
    guessed: frozenset[str]
    """The reference's outputs that neither a name nor the user has paired."""

    def read(self, inputs: SampleSource, options: ImageOptions | None) -> Samples:
        options = options or ImageOptions()
        specs = [
            replace(spec, recipe=other.recipe) if other and not spec.recipe else spec
            for spec, other in self.inputs
        ]
        if not self.images:
            return read_samples(inputs, specs, options)
        if any(spec.image for spec in specs):
            samples = read_samples(
                inputs, specs, ImageOptions(options.resize) if self.flagged else options
            )
            for spec in specs:
                if spec.image is not None and spec.image.layout != self.images[spec.name].layout:
                    samples[spec.name] = _mapped(samples[spec.name], partial(np.flip, axis=-3))
            return samples
        specs = [
            replace(spec, dtype=np.dtype(np.float32)) if spec.name in self.images else spec
            for spec in specs
        ]
        plain = ImageOptions(options.resize, scale=1.0)
        samples = read_samples(inputs, specs, plain)
        for spec in (spec for spec in specs if spec.name in self.images and spec.image is None):
            image, rows = self.images[spec.name], samples[spec.name]
            from_files = are_pictures(rows)
            if from_files and image.layout == "BGR":
                samples = read_samples(inputs, specs, replace(plain, bgr=True))
            elif not (from_files or holds_pixels(rows, spec, image, spec.name in self.flagged)):
                samples[spec.name] = _mapped(rows, partial(_undo, spec=spec, image=image))
        return samples

    def reference_shapes(self, shapes: Mapping[str, Sequence[int]]) -> dict[str, tuple[Any, ...]]:
        """Shapes of the candidate's inputs, as the reference takes them."""
        return {
            spec.name: in_layout_of(spec, replace(other, shape=tuple(shapes[other.name]))) or ()
            for spec, other in self.inputs
            if other is not None and other.name in shapes
        }

    def as_taken(self, samples: Samples, by_candidate: bool) -> Samples:
        """The samples for one model, where the two differ only in which inputs are images."""
        taken = dict(samples)
        for spec, other in self.inputs:
            if other is not None and spec.name in self.images:
                change = partial(self._seen_by, spec=spec, taker=other if by_candidate else spec)
                taken[spec.name] = _mapped(samples[spec.name], change)
        return taken

    def feeds(self, given: Tensors) -> tuple[dict[str, Array], dict[str, Array]]:
        """One run's samples, as the reference and as the candidate take them."""
        ours, theirs = dict(given), {}
        for spec, other in self.inputs:
            if other is not None:
                ours[spec.name] = self._seen_by(given[spec.name], spec, spec)
                theirs[other.name] = _reshaped(self._seen_by(given[spec.name], spec, other), other)
        return ours, theirs

    def _seen_by(self, array: Array, spec: TensorSpec, taker: TensorSpec) -> Array:
        """Pixels are rounded, for both models alike, but never clipped."""
        if (image := self.images.get(spec.name)) is not None:
            array = np.rint(np.moveaxis(array, channel_axis(spec), -3))
            if taker.image is None:
                array = np.moveaxis(preprocessed(array, image), -3, channel_axis(taker))
            elif taker.image.layout != image.layout:
                array = np.flip(array, -3)
        return array.astype(taker.dtype, copy=False)


def match_interfaces(
    reference: ir.Model,
    candidate: ir.Model,
    flags: Mapping[str, ImageOptions] | None = None,
    pairs: Mapping[str, str] | None = None,
) -> Interfaces:
    """`flags` go by the reference's input, with "" for all; `pairs` give the candidate's names."""
    flags, pairs = flags or {}, pairs or {}
    ours, theirs = input_specs(reference), input_specs(candidate)
    inputs, _ = _pair(ours, theirs, pairs)
    outputs, guessed = _pair(output_specs(reference), output_specs(candidate), pairs)
    made = {
        (a, b)
        for spec, other in (*inputs, *outputs)
        if other is not None
        for a, b in itertools.product((spec.name, spec.alias), (other.name, other.alias))
    }
    for ends in pairs.items() - made:
        sides = (
            ", ".join(spec.name for spec in (*input_specs(model), *output_specs(model)))
            for model in (reference, candidate)
        )
        raise NormfoldError(
            "--pair {}={} fits no two free inputs or outputs: ".format(*ends)
            + "the reference has {}, and the candidate {}.".format(*sides)
        )
    fed = {other.name for spec, other in inputs if other and _compatible(spec, other)}
    if unfed := [spec for spec in theirs if spec.name not in fed]:
        raise NormfoldError(
            f"The models take different inputs: nothing fits the candidate's '{unfed[0]}' among "
            f"the reference's ({'; '.join(map(str, ours))})."
        )
    images, flagged = {}, set()
    for spec, other in inputs:
        if other is None or (built_in := spec.image or other.image) is None:
            continue
        given = flags.get(spec.name, flags.get("", ImageOptions()))
        images[spec.name], taker = built_in, other if spec.image else spec
        given = given.or_recorded(taker)
        if taker.image is None and given.normalises:
            usual = 1 / 255 if taker.dtype.kind == "f" else 1
            images[spec.name] = image_spec(given, len(built_in.scale), usual)
            flagged.add(spec.name)
        elif taker.image is None and given.bgr and built_in.layout == "RGB":
            images[spec.name] = replace(built_in, layout="BGR")
    return Interfaces(inputs, outputs, images, frozenset(flagged), frozenset(guessed))


def holds_pixels(rows: Rows, spec: TensorSpec, image: ImageSpec, flagged: bool) -> bool:
    """Whether arrays are pixels, rather than already preprocessed."""
    array = rows[:_SCANNED]
    if array.min() < 0 or not 1 < array.max() <= 255:
        return False
    return (array == np.rint(array)).all() or (
        flagged and _undo(array, spec, image).max() > 2 * 255
    )


def _undo(array: Array, spec: TensorSpec, image: ImageSpec) -> Array:
    axis = channel_axis(spec)
    return np.moveaxis(as_pixels(np.moveaxis(array, axis, -3), image), -3, axis).astype(np.float32)


def _mapped(rows: Rows, change: Callable[[Array], Array]) -> LazyRows:
    first = change(rows[:1])
    return LazyRows((rows.shape[0], *first.shape[1:]), first.dtype, lambda i: change(rows[i]))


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
