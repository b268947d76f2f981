"""Inputs that reach every part of a model: all scales, sizes, arms and kinds of padding."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import onnx_ir as ir

from normfold.converter.parity.comparison import Comparison
from normfold.converter.parity.interfaces import in_layout_of
from normfold.converter.parity.translation.allowance import is_mask
from normfold.converter.parity.translation.positions import doubtful_lengths
from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.base.types import Array, Tensors
from normfold.runtime.engines.session import plan_runs
from normfold.runtime.graph.interface import TensorSpec
from normfold.runtime.graph.ops import COMPARISONS, ELEMENTWISE, MOVES_DATA
from normfold.runtime.graph.shape_limits import check_feeds, usual_shapes
from normfold.runtime.graph.shapes import Shapes, with_sizes
from normfold.runtime.graph.values import op, origin
from normfold.runtime.samples.batching import fixed_rows
from normfold.runtime.samples.generated import generate

_MOST_SETTINGS = 16  # Combinations of the values of inputs that may choose an arm.
_LONG = (512, 16000)  # Samples of sound, which `generate` finds no size for.
_LONGEST_TEXT = 2048  # Attention over more tokens would outgrow memory.
_PADDING_ROWS = 2  # Some tables of positions start with these, so that inputs must end sooner.
_STORED_THROUGH = (*MOVES_DATA, "Cast", "DequantizeLinear")


@dataclass(frozen=True)
class Stimulus:
    """One input, as each model takes it. `partners` names the candidate's input for each of the
    reference's. `scale` is that of generated floats."""

    description: str
    reference: dict[str, Array]
    candidate: dict[str, Array]
    partners: Mapping[str, str]
    generated: bool
    scale: float = 1.0

    @property
    def extreme(self) -> bool:
        """Whether this may be far beyond what the models were made for."""
        return self.scale > 1


@dataclass(frozen=True)
class _Kind:
    """Floats are `scale` times numbers from 0 to 1 or, if `signed`, normal ones about `centre`.

    With `padded`, masks end in zeros, and indices range over their whole table.
    """

    description: str
    scale: float
    signed: bool
    padded: bool
    centre: float = 0.0


_KINDS = (
    _Kind("noise", 1, signed=True, padded=True),
    _Kind("values from 0 to 255", 255, signed=False, padded=False),
    _Kind("noise at a scale of 0.01", 0.01, signed=True, padded=True),
    _Kind("values from 0 to 1", 1, signed=False, padded=False),
    _Kind("noise at a scale of 255", 255, signed=True, padded=True, centre=-0.5),
)


@dataclass
class _Uses:
    """What the graphs do with an input: the rows of the tables that it indexes, the numbers that
    it is compared with, and whether it becomes a mask."""

    rows: list[int] = field(default_factory=list)
    compared: list[float] = field(default_factory=list)
    mask: bool = False


def _stored(
    value: ir.Value | None, through: Sequence[str] = _STORED_THROUGH
) -> ir.TensorProtocol | None:
    source = origin(value, through)
    return None if source is None else ir.convenience.get_const_tensor(source)


def _add_uses(uses: _Uses, start: ir.Value) -> None:
    """Floats are followed only while they are moved about or turned round, as in 1 − mask."""
    floats = start.dtype is not None and start.dtype.is_floating_point()
    passing = MOVES_DATA | ({"Cast", "Sub"} if floats else ELEMENTWISE - COMPARISONS)
    reached = [start]
    for value in reached:
        for node, slot in value.uses():
            if op(node) == "Gather" and slot == 1:
                table = _stored(node.inputs[0], ("Cast", "DequantizeLinear", "Identity"))
                if table is not None:
                    uses.rows.append(table.shape.numpy()[node.attributes.get_int("axis", 0)])
            elif op(node) == "OneHot" and (depth := _stored(node.inputs[1])) is not None:
                uses.rows.append(int(depth.numpy().item()))
            elif op(node) in COMPARISONS and (other := _stored(node.inputs[1 - slot])) is not None:
                uses.compared += np.unique(other.numpy()).astype(float).tolist()
            elif (
                op(node) == "Mul"
                and (factor := _stored(node.inputs[1 - slot]))
                and factor.size == 1
                and is_mask(factor.numpy())
            ):
                uses.mask = True
            elif op(node) in passing and len(reached) < 64:  # Further on it is no index any more.
                reached += [output for output in node.outputs if output not in reached]


def _floats(kind: _Kind, shape: tuple[int, ...], rng: np.random.Generator) -> Array:
    """Grain on patches of several sizes: white noise alone is all alike after a few poolings."""
    noise = rng.standard_normal(shape, np.float32)
    if len(shape) > 2:
        for patch in (4, 16, max(shape)):
            coarse = [size if axis < 2 else -(-size // patch) for axis, size in enumerate(shape)]
            patches = rng.standard_normal(coarse, np.float32)
            for axis in range(2, len(shape)):
                patches = patches.take(np.arange(shape[axis]) // patch, axis)
            noise += patches
        noise /= 2
    values = noise + kind.centre if kind.signed else 0.5 + 0.499 * np.tanh(noise)
    return np.asarray(kind.scale * values)


def _padding_mask(kind: _Kind, shape: tuple[int, ...], rng: np.random.Generator) -> Array:
    """Ones, then zeros, along the last axis."""
    if not kind.padded or not shape:
        return np.ones(shape)
    length = shape[-1]
    return np.arange(length) < rng.integers((length + 2) // 3, max(length, 2), (*shape[:-1], 1))


def _array(spec: TensorSpec, uses: _Uses, kind: _Kind, rng: np.random.Generator) -> Array:
    shape = _shape(spec)
    if spec.image is not None or (spec.dtype == np.uint8 and not uses.rows):
        values = _floats(replace(kind, scale=1, signed=True), shape, rng)
        contrast = 8 if kind.scale < 1 else 128 if kind.scale > 1 else 56
        return np.asarray(
            np.clip(np.rint((120 if kind.signed else 170) + contrast * values), 0, 255)
        )
    if spec.dtype.kind == "f" and not uses.mask:
        return _floats(kind, shape, rng)
    numbers = [number for number in uses.compared if abs(number) < 2**31]
    if uses.rows:
        rows = min(uses.rows)
        values = rng.integers(0, rows if kind.padded else min(rows, 8), shape)
        special = [number for number in numbers if 0 <= number < rows] or [0]
        return np.where(_padding_mask(kind, shape, rng), values, rng.choice(special, shape))
    if spec.dtype.kind in "iu" and set(numbers) - {0, 1}:
        choices = np.unique([*numbers, *(np.add(numbers, 1) if kind.scale > 1 else [0])])
        return rng.permutation(np.resize(rng.permutation(choices), math.prod(shape))).reshape(shape)
    if spec.dtype.kind in "iu" and kind.scale > 1 and not (uses.mask or numbers):
        return rng.integers(0, 256 if kind.signed else 8, shape)
    return _padding_mask(kind, shape, rng)


def _shape(spec: TensorSpec) -> tuple[int, ...]:
    return tuple(size for size in spec.shape or () if isinstance(size, int))


def _as_sound(spec: TensorSpec, length: int) -> TensorSpec:
    return with_sizes(spec, (length,)) if spec.shape and len(spec.shape) <= 3 else spec


def _switch_values(spec: TensorSpec, uses: _Uses) -> list[float]:
    """The values to try for an input of one number, which may choose an arm."""
    if math.prod(_shape(spec)) != 1 or uses.rows or spec.image is not None:
        return []
    numbers = list(dict.fromkeys(number for number in uses.compared if abs(number) < 2**31))
    if spec.dtype.kind == "b":
        return [1, 0]
    if numbers:
        return [*numbers, max(numbers) + 1, *([min(numbers) - 1] * (spec.dtype.kind != "u"))]
    return [] if spec.dtype.kind == "f" else [1, 0, 2]


class Inputs:
    def __init__(self, comparison: Comparison) -> None:
        self._comparison = c = comparison
        self.unreached: list[ir.Node] = []
        """The nodes whose tables are in doubt only at a length that is too great to try."""
        self._pairs = c.interfaces.inputs
        self._partners = {spec.name: other.name for spec, other in self._pairs if other}
        self._uses = {spec.name: _Uses() for spec, _ in self._pairs}
        ours, theirs = (
            {v.name: v for v in s.model.graph.inputs} for s in (c.reference, c.candidate)
        )
        for name, uses in self._uses.items():
            _add_uses(uses, ours[name])
            if name in self._partners:
                _add_uses(found := _Uses(), theirs[self._partners[name]])
                uses.compared += [] if uses.rows else found.compared

    def samples(self, most: int, also: Sequence[int] = ()) -> Iterator[Stimulus]:
        """Runs spread over the user's samples, and those that hold the samples in `also`."""
        if (samples := self._comparison.samples) is None:
            return
        fixed = (
            fixed_rows(other)
            for spec, other in self._pairs
            if other is not None and len(other.shape or ()) == len(spec.shape or ())
        )
        runs = plan_runs(self._comparison.reference.session, samples, next(filter(None, fixed), 1))
        size = max(runs.size, 1)
        spread = np.linspace(0, len(runs) - 1, min(len(runs), most)).astype(int).tolist()
        for index in dict.fromkeys([*(sample // size for sample in also), *spread]):
            if index < len(runs):
                yield self._stimulus(f"sample {index * size}", runs.batch(index).feeds, False)

    def generated(self) -> Iterator[Stimulus]:
        """Every kind at the usual size, then the other arms, then the other sizes."""
        if any(spec.dtype.kind in "OSU" for spec, _ in self._pairs):
            return
        for number, chosen in enumerate(self._comparison.shapes or [{}]):
            free = [self._narrowed(spec, other, chosen) for spec, other in self._pairs]
            if (specs := self._sized(free)) is None:
                continue
            if number:
                yield from self._of_size(specs)
                continue
            switches = {s.name: v for s in specs if (v := _switch_values(s, self._uses[s.name]))}
            settings = itertools.islice(itertools.product(*switches.values()), _MOST_SETTINGS)
            for turn, values in enumerate(settings):
                setting = dict(zip(switches, values, strict=True))
                sized = self._suiting(setting, free, specs)
                yield from (
                    self._draw(sized, kind, setting) for kind in _KINDS[: 3 if turn else None]
                )
            for other_specs in _other_sizes(free, specs):
                yield from self._of_size(other_specs)
            yield from self._long(free, specs)

    def _long(self, free: list[TensorSpec], usual: list[TensorSpec]) -> Iterator[Stimulus]:
        """Inputs long enough to read the rows in which the tables of positions seem to differ."""
        c, tried = self._comparison, [usual]
        if all(spec.is_static for spec in free):
            return
        for node, length in doubtful_lengths(c.reference.model, c.candidate.model, c.half):
            for shorter in range(length, max(length - _PADDING_ROWS - 1, 0), -1):
                if (specs := _resized(free, usual, "long", shorter)) in tried:
                    break
                tried.append(specs)
                if (stimulus := next(self._of_size(specs), None)) is None:
                    break
                if length > _LONGEST_TEXT:
                    self.unreached.append(node)
                    break
                try:
                    c.reference.session.run(stimulus.reference)
                except NormfoldError:
                    continue
                yield stimulus
                break

    def _of_size(self, specs: list[TensorSpec]) -> Iterator[Stimulus]:
        first = {s.name: v[0] for s in specs if (v := _switch_values(s, self._uses[s.name]))}
        stimulus = self._draw(specs, _KINDS[0], first)
        sizes = " and ".join(dict.fromkeys("x".join(map(str, _shape(s))) for s in specs if s.shape))
        if self._accepts(stimulus):
            yield replace(stimulus, description=f"noise of the size {sizes}")

    def _narrowed(self, spec: TensorSpec, other: TensorSpec | None, chosen: Shapes) -> TensorSpec:
        """The reference's input, with the sizes that the user or the candidate fixes."""
        spec = with_sizes(spec, chosen.get(spec.name))
        if other is None:
            return spec
        return replace(with_sizes(spec, in_layout_of(spec, other)), image=spec.image or other.image)

    def _sized(self, specs: list[TensorSpec]) -> list[TensorSpec] | None:
        """Free sizes as either model usually has them, or the samples do, or else any that run."""
        c = self._comparison
        ours = usual_shapes(c.reference.model)
        theirs = c.interfaces.reference_shapes(usual_shapes(c.candidate.model))
        specs = [with_sizes(with_sizes(s, theirs.get(s.name)), ours.get(s.name)) for s in specs]
        if all(spec.is_static for spec in specs):
            return specs
        if (sample := next(self.samples(1), None)) is not None:
            return [with_sizes(spec, sample.reference[spec.name].shape) for spec in specs]
        return self._any_size(specs, {})

    def _suiting(
        self, setting: Mapping[str, float], free: list[TensorSpec], usual: list[TensorSpec]
    ) -> list[TensorSpec]:
        """The usual sizes, unless the arm that a setting chooses needs others."""
        if setting and free != usual:
            try:
                self._comparison.reference.session.run(
                    self._draw(usual, _KINDS[0], setting).reference
                )
            except NormfoldError:
                found = self._any_size(free, setting)
                return (
                    found
                    if found and self._accepts(self._draw(found, _KINDS[0], setting))
                    else usual
                )
        return usual

    def _any_size(
        self, specs: list[TensorSpec], setting: Mapping[str, float]
    ) -> list[TensorSpec] | None:
        def run(feeds: Tensors) -> Tensors:
            fixed = {name: np.full_like(feeds[name], value) for name, value in setting.items()}
            ours, _ = self._comparison.interfaces.feeds({**feeds, **fixed})
            self._comparison.reference.session.run(ours)
            return {}

        for options in (specs, *([_as_sound(spec, length) for spec in specs] for length in _LONG)):
            if found := generate(options, run):
                return [with_sizes(spec, found[0][spec.name].shape) for spec in specs]
        return None

    def _accepts(self, stimulus: Stimulus) -> bool:
        try:
            check_feeds(self._comparison.reference.model.graph.inputs, stimulus.reference)
            check_feeds(self._comparison.candidate.model.graph.inputs, stimulus.candidate)
        except NormfoldError:
            return False
        return True

    def _draw(
        self, specs: list[TensorSpec], kind: _Kind, switches: Mapping[str, float]
    ) -> Stimulus:
        rng = np.random.default_rng(_KINDS.index(kind))
        arrays = {}
        for spec in specs:
            if spec.name in switches:
                array = np.full(_shape(spec), switches[spec.name])
            else:
                array = _array(spec, self._uses[spec.name], kind, rng)
            arrays[spec.name] = np.asarray(array).astype(spec.dtype)
        pictures = any(spec.image is not None for spec in specs)
        settings = "".join(f", {name} = {value:g}" for name, value in switches.items())
        description = ("a generated picture" if pictures else kind.description) + settings
        floats = any(spec.dtype.kind == "f" and spec.image is None for spec in specs)
        return replace(self._stimulus(description, arrays, True), scale=kind.scale if floats else 1)

    def _stimulus(self, description: str, arrays: Tensors, generated: bool) -> Stimulus:
        given = dict(arrays)
        for spec, other in self._pairs:
            if other is not None and other.dtype == np.float16 and other.image is None:
                given[spec.name] = given[spec.name].astype(np.float16).astype(spec.dtype)
        ours, theirs = self._comparison.interfaces.feeds(given)
        return Stimulus(description, ours, theirs, self._partners, generated)


def _other_sizes(free: list[TensorSpec], usual: list[TensorSpec]) -> Iterator[list[TensorSpec]]:
    """One sample for several or several for one; an oblong size; and an odd one."""
    seen = [usual]
    for change in ("batch", "oblong", "odd"):
        if (specs := _resized(free, usual, change)) not in seen:
            seen.append(specs)
            yield specs


def _resized(
    free: list[TensorSpec], usual: list[TensorSpec], change: str, length: int = 0
) -> list[TensorSpec]:
    """The usual sizes with one change. A "long" input is one sample whose last free size is
    `length`."""
    batches = {spec.shape[0] for spec in free if spec.shape and len(spec.shape) > 1} - {None}
    specs = []
    for spec, sized in zip(free, usual, strict=True):
        shape = list(_shape(sized))
        declared = spec.shape or (None,) * len(shape)
        axes = [axis for axis, size in enumerate(declared) if not isinstance(size, int)]
        rows = [a for a in axes if declared[a] in batches or (a == 0 and len(shape) > 1)]
        others = [axis for axis in axes if axis not in rows]
        for axis in rows if change in ("batch", "long") else ():
            shape[axis] = 3 if change == "batch" and shape[axis] == 1 else 1
        if others and change != "batch":
            chosen = others[-2:][0] if change == "odd" else others[-1]
            for axis in others:
                if axis == chosen or (declared[axis] and declared[axis] == declared[chosen]):
                    # Most networks that halve their input want a multiple of 32.
                    step = min(shape[axis], 32) if change == "oblong" else 1
                    shape[axis] = length or shape[axis] + step
        specs.append(replace(sized, shape=tuple(shape)))
    return specs
