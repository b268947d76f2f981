"""Inputs that stand in for samples, made to suit what the graph says of its data."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import onnx_ir as ir

from normfold.converter.passes.half.input_uses import InputUses, input_uses
from normfold.converter.passes.half.measure import as_single
from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.base.types import Array, Runner, Tensors
from normfold.runtime.engines.first_norms import USUAL, usual_fits
from normfold.runtime.engines.ort import exact_runner
from normfold.runtime.graph.interface import TensorSpec, describe, input_specs
from normfold.runtime.graph.shapes import Shapes, with_sizes
from normfold.runtime.graph.values import constant
from normfold.runtime.samples.fitting import channel_axis
from normfold.runtime.samples.generated import generate
from normfold.runtime.samples.photos import photo_like
from normfold.runtime.samples.pixels import image_spec, picture_channels, preprocessed

Feeds = dict[str, Array]

BYTE_SCALES = (16.0, 512.0)
"""A picture whose numbers the graph puts between these sizes is taken to hold bytes."""

_UNITS, _BYTES = ("ImageNet's", "0 to 1", "-1 to 1"), ("bytes",)
_SMALLEST_PICTURE = 24  # Anything smaller is as likely a map of features.
_ASKING_SIDE = 80  # Enough to tell the usual preprocessings apart, at an eighth of the cost.
_PHOTOS = 4  # Made together, so that they differ in tone as photographs do.
_INDEX_CHOICES = 16  # An integer compared with fewer numbers is no one-hot code.


def is_picture(spec: TensorSpec) -> bool:
    if spec.image is not None or picture_channels(spec) is None or spec.shape is None:
        return spec.image is not None
    sides = spec.shape[1:3] if channel_axis(spec) == -1 else spec.shape[2:]
    return all(not isinstance(side, int) or side >= _SMALLEST_PICTURE for side in sides)


def fitting_preprocessings(model: ir.Model) -> dict[str, list[str]]:
    """For each picture input, the usual preprocessings that its first norms agree with."""
    found = {}
    for index, value in enumerate(model.graph.inputs):
        if not isinstance(value.type, ir.TensorType) or value.is_initializer():
            continue
        if (spec := describe(value)).image is None and spec.shape and is_picture(spec):
            small, last = model.clone(), channel_axis(spec) == -1
            shape = list(spec.shape)
            shape[slice(1, 3) if last else slice(2, 4)] = _ASKING_SIDE, _ASKING_SIDE
            small.graph.inputs[index].shape = ir.Shape(shape)
            if fits := usual_fits(small, spec.name):
                found[spec.name] = [fit.name for fit in fits]
    return found


def check_feeds(model: ir.Model, shapes: Shapes) -> list[Feeds]:
    """The noise that the check will try, at sizes that the model runs on; maybe none."""
    specs = [with_sizes(spec, shapes.get(spec.name)) for spec in input_specs(model)]
    if all(spec.is_static for spec in specs):
        return generate(specs, lambda feeds: {})
    try:
        run: Runner = exact_runner(model)
    except NormfoldError:
        return []
    working: list[list[tuple[int, ...]]] = []

    def try_sizes(feeds: Tensors) -> Tensors:
        if (sizes := [array.shape for array in feeds.values()]) not in working:
            run(as_single(feeds))
            working.append(sizes)
        return {}

    return generate(specs, try_sizes, batch=1)


@dataclass(frozen=True)
class Probes:
    """Makes inputs of the sizes in `noise`. `scales` has the deviation of each float input that
    the graph says is not about 1, and `preprocessings` is from `fitting_preprocessings`."""

    specs: Sequence[TensorSpec]
    uses: Mapping[str, InputUses]
    noise: Sequence[Feeds]
    scales: Mapping[str, float]
    preprocessings: Mapping[str, Sequence[str]]
    _photos: dict[tuple[int, ...], Array] = field(default_factory=dict, init=False)

    @property
    def pictured(self) -> bool:
        return any(map(is_picture, self.specs))

    def lifelike(self, count: int) -> list[Feeds]:
        """As like the real data as the graph lets them be."""
        return [self.draw(turn) for turn in range(count if self.noise else 0)]

    def draw(self, turn: int, shapes: Shapes | None = None) -> Feeds:
        rng, feeds = np.random.default_rng([15, turn]), {}
        for spec in self.specs:
            usual = self.noise[turn % len(self.noise)][spec.name]
            shape = tuple((shapes or {}).get(spec.name, usual.shape))
            array = self._array(replace(spec, shape=shape), np.resize(usual, shape), turn, rng)
            feeds[spec.name] = np.asarray(array, spec.dtype, order="C")
        return feeds

    def silence(self) -> Feeds:
        return self.draw(0) | {
            spec.name: np.zeros_like(self.noise[0][spec.name])
            for spec in self.specs
            if self.is_signal(spec)
        }

    def is_signal(self, spec: TensorSpec) -> bool:
        """Whether an input holds measurements, rather than flags, indices or sizes."""
        uses = self.uses[spec.name]
        return spec.dtype.kind in "fV" and not (uses.mask or uses.counts)

    def _array(self, spec: TensorSpec, usual: Array, turn: int, rng: np.random.Generator) -> Array:
        uses, shape = self.uses[spec.name], usual.shape
        if uses.rows is not None:
            return _indices(uses, shape, turn, rng)
        if uses.mask and shape:  # All real, or padded from some place on.
            real = rng.integers(1, shape[-1] + 1, (*shape[:-1], 1)) if turn % 2 else shape[-1]
            return np.broadcast_to(np.arange(shape[-1]) < real, shape)
        declared = next(each for each in self.specs if each.name == spec.name)
        if is_picture(declared) and (self.is_signal(spec) or spec.dtype == np.uint8):
            return self._picture(spec, turn)
        if spec.dtype.kind in "iu":
            choices = np.unique(np.concatenate([[], *map(np.ravel, uses.landmarks)]))
            if len(choices) >= _INDEX_CHOICES:  # Some runs use few, as padding does.
                return rng.choice(rng.choice(choices, 2) if turn % 4 == 3 else choices, shape)
            if spec.dtype.itemsize <= 2 and not uses.counts:  # Bytes, or 16-bit sound.
                return rng.integers(np.iinfo(spec.dtype).min, np.iinfo(spec.dtype).max, shape)
        if not self.is_signal(spec):
            return usual
        scale = self.scales.get(spec.name, 1.0)
        if turn % 4 == 1:  # Some models take no negative numbers.
            return np.asarray(scale * rng.uniform(0, 1, shape))
        return np.asarray(scale * rng.standard_normal(shape) + _centre(uses, shape))

    def _picture(self, spec: TensorSpec, turn: int) -> Array:
        shape = tuple(size for size in spec.shape or () if isinstance(size, int))
        last = spec.image is None and channel_axis(spec) == -1
        rows, channels, height, width = (shape[0], shape[3], *shape[1:3]) if last else shape
        if (kind := (channels, height, width, turn // _PHOTOS)) not in self._photos:
            self._photos.clear()
            self._photos[kind] = photo_like(_PHOTOS, *kind)
        pixels = self._photos[kind][(turn + np.arange(rows)) % _PHOTOS]
        if spec.image is None and spec.dtype != np.uint8:
            scale = self.scales.get(spec.name, 1.0)
            in_bytes = BYTE_SCALES[0] <= scale <= BYTE_SCALES[1]
            names = self.preprocessings.get(spec.name) or (_BYTES if in_bytes else _UNITS)
            flags = USUAL[names[turn % len(names)]]
            if channels == 1:
                flags = replace(
                    flags,
                    mean=flags.mean and (float(np.mean(flags.mean)),),
                    std=flags.std and (float(np.mean(flags.std)),),
                )
            pixels = preprocessed(pixels, image_spec(flags, channels))
            if not in_bytes and spec.name not in self.preprocessings:
                pixels = pixels * scale
        return np.moveaxis(pixels, 1, -1) if last else pixels


def make_probes(
    model: ir.Model,
    noise: Sequence[Feeds],
    scales: Mapping[str, float] | None = None,
    preprocessings: Mapping[str, Sequence[str]] | None = None,
) -> Probes:
    uses = {str(value.name): input_uses(value) for value in model.graph.inputs}
    return Probes(input_specs(model), uses, noise, scales or {}, preprocessings or {})


def _indices(uses: InputUses, shape: tuple[int, ...], turn: int, rng: np.random.Generator) -> Array:
    """From all over the table. The first run has its largest and smallest rows."""
    rows, gather = uses.rows or 1, uses.tables[0]
    indices = rng.integers(0, rows, math.prod(shape))
    table = constant(gather.inputs[0])
    if turn == 0 and table is not None and table.dtype.kind == "f":
        table = np.moveaxis(table, gather.attributes.get_int("axis", 0), 0)[:rows].reshape(rows, -1)
        order = np.argsort(np.maximum(table.max(axis=1), -table.min(axis=1)))
        count = min(rows, len(indices) // 2 or 1)
        indices[:count] = np.column_stack([order[::-1], order]).ravel()[: min(count, len(indices))]
    return indices.reshape(shape)


def _centre(uses: InputUses, shape: tuple[int, ...]) -> Array | float:
    """Where the graph centres its input, data lies about that constant."""
    for offset in uses.offsets:
        if offset.ndim <= len(shape) and all(
            size in (1, own) for size, own in zip(offset.shape[::-1], shape[::-1], strict=False)
        ):
            return offset
    return 0.0
