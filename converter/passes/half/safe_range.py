"""Finding how large a model's inputs may get before float16 overflows inside it.

The model runs on patterns that drive it hard, at amplitudes that are powers of two. An amplitude
is safe if nothing overflows at twice as much. That is a measurement: bounds that hold for every
input grow with each layer, and would leave a deep network no range at all.
"""

import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from normfold.converter.passes.half.arithmetic import total_operations
from normfold.converter.passes.half.masks import SCORE_LIMIT
from normfold.converter.passes.half.measure import sample_runs
from normfold.converter.passes.half.probes import (
    Feeds,
    Probes,
    check_feeds,
    is_picture,
    make_probes,
)
from normfold.converter.passes.half.rules import has_growing_sums
from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.base.types import Array, Runner, Samples
from normfold.runtime.engines.ort import exact_runner
from normfold.runtime.engines.overflow import Watch, differs, overflow_limits
from normfold.runtime.graph.dtypes import dtypes
from normfold.runtime.graph.float16 import LARGEST
from normfold.runtime.graph.interface import TensorSpec, describe
from normfold.runtime.graph.ops import MOVES_DATA
from normfold.runtime.graph.safe_inputs import SafeInputs
from normfold.runtime.graph.shapes import Shapes
from normfold.runtime.graph.values import op, origin

_MARGIN = 2.0
_WHITE = 255.0
# Normalised pictures and bytes. To reach these a picture does without the margin: over so many
# pixels, a pattern's peak hardly varies from draw to draw.
_PICTURE_RANGES = (4.0, 256.0)
_LOWEST, _FIRST, _HIGHEST = -40, 8, 31  # Powers of two: bytes come first, and 32-bit sound last.
_LONGEST_STEP = 8  # In powers of two. A longer step could pass over a range that overflows.
_BUDGET = 2e9  # Operations for one amplitude. A larger model gets all patterns in one run.
_MOST_RUNS = 32
_MOST_SEPARATE = 4  # More inputs than this, such as a cache's, share one amplitude.
_PATTERNS = 5

Powers = Mapping[str, int]


def find_safe_inputs(
    model: ir.Model, samples: Samples | None, sizes: Sequence[Shapes], from_norms_alone: bool
) -> tuple[SafeInputs, list[str]]:
    """For a finished model, whose flexible inputs take `sizes`. Also returns warnings.

    Where ranges came `from_norms_alone`, only the data that the norms describe is vouched for.
    """
    floats = {
        str(value.name): value
        for value in model.graph.inputs
        if isinstance(value.type, ir.TensorType) and value.type.dtype.is_floating_point()
        if not value.is_initializer()
    }
    specs = {name: describe(value) for name, value in floats.items()}
    if ir.DataType.FLOAT16 not in dtypes(model) or not floats:
        return {name: _ends(spec, _type_limit(floats[name])) for name, spec in specs.items()}, []

    if from_norms_alone:
        return {
            name: _ends(spec, _PICTURE_RANGES[spec.image is not None])
            for name, spec in specs.items()
        }, []

    # An input that float16 holds as it is needs no margin: it is never larger than it is.
    watched = overflow_limits(model.graph, on_device=True)
    casts = {v: origin(v, {*MOVES_DATA, "Cast"}) for v in watched if op(v.producer()) == "Cast"}
    stored = {v: start for v, start in casts.items() if start in floats.values()}
    limits = {value: limit for value, limit in watched.items() if value not in stored}
    limits |= {
        value: value.meta[SCORE_LIMIT]
        for node in model.graph
        for value in node.outputs
        if SCORE_LIMIT in value.meta
    }
    caps = {
        name: LARGEST if value in stored.values() else min(_type_limit(value), 2.0**_HIGHEST)
        for name, value in floats.items()
    }
    try:
        probes = make_probes(model, _some_feeds(model, samples, sizes[0]))
        powers = _measure(model, limits, probes, sizes, caps)
    except NormfoldError:
        powers = None
    if powers is None:
        warning = (
            "The model does not run on generated inputs, so no range of inputs is known to be "
            "safe in float16; give real samples with --inputs."
        )
        return {name: [0.0, 0.0] for name in floats}, [warning]
    ranges = {}
    for name, spec in specs.items():
        uses = probes.uses[name]
        if name in powers:
            amplitude = 2.0 ** powers[name]
            if spec.image is None and is_picture(spec) and _MARGIN * amplitude in _PICTURE_RANGES:
                amplitude *= _MARGIN
            ranges[name] = _ends(spec, min(amplitude, caps[name]))
        elif uses.mask or uses.rows:
            ranges[name] = [0.0, 1.0 if uses.rows is None else uses.rows - 1.0]
        else:
            ranges[name] = _ends(spec, caps[name])
    return ranges, []


def _type_limit(value: ir.Value) -> float:
    return LARGEST if value.dtype == ir.DataType.FLOAT16 else float(np.finfo(np.float32).max)


def _ends(spec: TensorSpec, amplitude: float) -> list[float]:
    return [-amplitude, amplitude] if spec.image is None else [0.0, min(amplitude, _WHITE)]


def _some_feeds(model: ir.Model, samples: Samples | None, usual: Shapes) -> list[Feeds]:
    if samples is None:
        return check_feeds(model, usual)
    return [sample_runs(model, samples, most=1).batch(0).feeds]


def _measure(
    model: ir.Model,
    limits: Mapping[ir.Value, float],
    probes: Probes,
    sizes: Sequence[Shapes],
    caps: Mapping[str, float],
) -> Powers | None:
    """The safe power of two for each input that holds measurements."""
    if not probes.noise:
        return None
    signals = [spec for spec in probes.specs if probes.is_signal(spec)]
    if not signals:
        return {}
    watch = Watch(model, limits)
    emulate: Runner | None = exact_runner(model, rounding=True) if watch.blind else None
    numbers = sum(array.size for array in probes.noise[0].values())
    runs = min(int(_BUDGET / (total_operations(model.graph) + 100 * numbers)), _MOST_RUNS)
    turns = [(turn, sizes[0] if len(sizes) > 1 else None) for turn in range(runs)]
    turns = turns if runs >= _PATTERNS else [(-1, None)]
    if len(sizes) > 1 and has_growing_sums(model.graph):
        turns += [(turn, max(sizes, key=_count)) for turn in range(2)]
    drawn = [(turn, probes.draw(max(turn, 0), shapes)) for turn, shapes in turns]

    def share(powers: Powers) -> float:
        """The largest share of its limit that a tensor takes, with the margin."""
        largest = 0.0
        for turn, feeds in drawn:
            rng = np.random.default_rng(turn + 1)
            loud = {
                s.name: _drive(s, _pattern(turn, feeds[s.name].shape, rng), powers[s.name])
                for s in signals
            }
            exact, found = watch.run(feeds | loud)
            if emulate is not None and _is_ruined(emulate(feeds | loud), exact):
                found = max(found, 4.0)
            if (largest := max(largest, found)) > 1:
                break
        return largest

    tops = {s.name: math.ceil(math.log2(_ends(s, caps[s.name])[1])) for s in signals}
    common = _highest(
        lambda power: share({name: min(power, top) for name, top in tops.items()}),
        max(tops.values()),
        thrifty=runs == 0,
    )
    powers = {name: min(common, top) for name, top in tops.items()}
    for name in tops if 1 < len(tops) <= _MOST_SEPARATE else ():

        def alone(power: int, name: str = name) -> float:
            return share(powers | {name: power})

        powers[name] = _highest(alone, tops[name], thrifty=runs == 0, known=powers[name])
    return powers


def _count(shapes: Shapes) -> int:
    return sum(map(math.prod, shapes.values()))


def _is_ruined(actual: Mapping[str, Array], exact: Mapping[str, Array]) -> bool:
    """Only a gross difference counts, since loud inputs also make rounding worse."""

    def blurred(name: str) -> Array:
        a, e = actual[name], exact[name]
        if e.dtype.kind != "f" or a.shape != e.shape:
            return e
        near = np.abs(a - e) <= np.abs(e[np.isfinite(e)]).max(initial=0) / 4
        return np.where(near, e, a)

    with np.errstate(all="ignore"):
        return differs({name: blurred(name) for name in exact}, exact)


def _highest(share: Callable[[int], float], top: int, thrifty: bool, known: int = _LOWEST) -> int:
    """The highest power at which the share is at most 1. It mostly doubles with each power.

    If `thrifty`, a power that is likely within two of it will do.
    """
    good, bad = known, top + 1
    power = min(_FIRST if known == _LOWEST else known + _LONGEST_STEP, top)
    while bad - good > 1:
        found = share(power)
        step = math.floor(-math.log2(found)) if found else _LONGEST_STEP
        if found <= 1:
            good = power
            if step <= (2 if thrifty else 0):
                break
        else:
            bad = power
        power += max(-_LONGEST_STEP, min(step, _LONGEST_STEP))
        if not good < power < bad:
            power = bad - 1 if bad > top else (good + bad) // 2
    return good


def _drive(spec: TensorSpec, pattern: Array, power: int) -> Array:
    amplitude = _MARGIN * 2.0**power
    if spec.image is not None:
        return np.asarray(np.maximum(pattern, 0) * min(amplitude, _WHITE), spec.dtype)
    limit = LARGEST if spec.dtype == np.float16 else math.inf
    return np.asarray(pattern * min(amplitude, limit), spec.dtype)


def _pattern(turn: int, shape: tuple[int, ...], rng: np.random.Generator) -> Array:
    """Numbers from −1 to 1, most at the ends. A turn of −1 has every pattern, side by side."""
    if turn < 0:
        if not shape:
            return np.ones(())
        axis = int(np.argmax(shape))
        band = np.arange(shape[axis]) * _PATTERNS // shape[axis]
        patterns = [_pattern(each, shape, rng) for each in range(_PATTERNS)]
        return np.asarray(np.choose(band.reshape(-1, *[1] * (len(shape) - axis - 1)), patterns))
    if turn < 2:
        return np.full(shape, 1 - 2 * turn, np.float32)
    if turn % 3 == 0 and shape:  # Patches, of which filters that smooth make more than of grain.
        side = int(rng.choice([2, 4, 16]))
        signs = rng.integers(0, 2, [n if n <= 4 else -(-n // side) for n in shape], np.int8)
        signs = signs[np.ix_(*(np.arange(n) // (1 if n <= 4 else side) for n in shape))]
    else:
        signs = rng.integers(0, 2, shape, np.int8)
    return np.asarray(signs if turn % 6 == 4 else 2 * signs - 1, np.float32)
