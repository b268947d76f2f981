"""One set of samples for several models, which may each take them in another way."""

import os
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from normfold.converter.parity.interfaces import Interfaces, holds_pixels, in_layout_of
from normfold.runtime.base.types import Samples
from normfold.runtime.engines.session import Session, take_samples
from normfold.runtime.graph.interface import ImageSpec, TensorSpec
from normfold.runtime.samples.options import ImageOptions
from normfold.runtime.samples.pixels import image_spec, same_preprocessing
from normfold.runtime.samples.read import SampleSource, are_pictures, read_samples, stored_arrays

_AS_STORED = ImageOptions(scale=1.0)


def read_for(
    session: Session, everyone: Sequence[Session], inputs: SampleSource, flags: ImageOptions
) -> tuple[Samples, ImageOptions]:
    """A model's samples, and the options that made them.

    What neither the flags nor its file say, it takes from a model whose input is of the same size:
    the name of its array, the resizing and the scaling.
    """
    if len(session.inputs) != 1:
        return take_samples(session, inputs, flags), flags
    [spec] = session.inputs
    lone = [other.inputs[0] for other in everyone if len(other.inputs) == 1]
    twins = [other for other in lone if _sizes(in_layout_of(spec, other)) == _sizes(spec.shape)]
    recipes = (other.recipe for other in (spec, *twins) if other.recipe is not None)
    spec = replace(spec, alias=_key(inputs, [spec, *lone]), recipe=next(recipes, None))
    built_in = next((other.image for other in (spec, *twins) if other.image is not None), None)
    if built_in is None:
        samples = take_samples(replace(session, inputs=[spec]), inputs, flags)
        return samples, flags.or_recorded(spec)

    tensor = next((other for other in twins if other.image is None), spec)
    plain = replace(spec, shape=tensor.shape, dtype=np.dtype(np.float32), image=None)
    rows = read_samples(inputs, [plain], replace(_AS_STORED, resize=flags.resize))[spec.name]
    files, pixels = are_pictures(rows), holds_pixels(rows, plain, built_in, flagged=True)
    if spec.image is None:
        recorded = flags.or_recorded(spec) if files else flags
        if (files or pixels) and spec.dtype.kind == "f" and not recorded.normalises:
            flags = replace(_as_flags(built_in), resize=flags.resize, bgr=files and _bgr(built_in))
        samples = take_samples(replace(session, inputs=[spec]), inputs, flags)
        return samples, flags.or_recorded(spec)
    if files:
        others = any(other.image is None for other in lone)
        redundant = others or same_preprocessing(image_spec(flags, len(built_in.scale)), built_in)
        flags = ImageOptions(flags.resize) if redundant else flags
        return read_samples(inputs, [spec], flags), flags
    pair = Interfaces([(plain, spec)], [], {spec.name: built_in}, *[frozenset([spec.name])] * 2)
    if flags.normalises and not pixels:
        inputs = read_samples(inputs, [plain], flags)
    return pair.as_taken(pair.read(inputs, None), by_candidate=True), flags


def _sizes(shape: Sequence[int | str | None] | None) -> list[int | None]:
    return [size if isinstance(size, int) else None for size in (shape or ())[1:]]


def _key(inputs: SampleSource, specs: Sequence[TensorSpec]) -> str | None:
    """The first of these inputs' names under which the samples are stored."""
    held = inputs if isinstance(inputs, dict) else {}
    if isinstance(inputs, str | os.PathLike):
        held = next(stored_arrays(inputs), ({}, None))[0]
    return next((name for spec in specs for name in (spec.name, spec.alias) if name in held), None)


def _bgr(image: ImageSpec) -> bool:
    return image.layout == "BGR"


def _as_flags(image: ImageSpec) -> ImageOptions:
    scale, bias = np.array(image.scale), np.array(image.bias)
    return ImageOptions(None, 1.0, tuple((-bias / scale).tolist()), tuple((1 / scale).tolist()))
