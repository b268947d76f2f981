"""Seeded inputs that stand in when the user gives none."""

import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.base.types import Array, Tensors
from normfold.runtime.graph.interface import TensorSpec

Draw = Callable[[np.random.Generator, tuple[int, ...]], Array]

_FREE_SIZES = (64, 48, 32, 224, 256, 96, 128, 320, 16, 8, 4, 3, 2, 1)
_SOUND_LENGTHS = (512, 16000)  # For a spectrogram, whose window is longer than the sizes above.
_MOST_ELEMENTS = 1 << 28
_RUNS = 3
_MOST_FLAGS = 4  # Every combination of this many boolean inputs is run.


def _smooth(rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
    """Noise with an offset on each plane: white noise alone is all alike after global pooling."""
    planes = shape[:2] + (1,) * (len(shape) - 2) if len(shape) > 2 else shape
    return np.asarray(0.7 * (rng.standard_normal(shape) + rng.standard_normal(planes)))


# In order of preference; the later ones suit logarithms, roots and exponentials.
_DRAWS: tuple[Draw, ...] = (
    lambda rng, shape: rng.standard_normal(shape),
    lambda rng, shape: rng.uniform(0, 1, shape),
    _smooth,
    lambda rng, shape: rng.uniform(0.25, 0.75, shape),
    lambda rng, shape: rng.uniform(1, 2, shape),
    lambda rng, shape: rng.uniform(0, 0.01, shape),
    lambda rng, shape: rng.uniform(-1, -0.25, shape),
)


def _sizings(specs: Sequence[TensorSpec], batch: int) -> Iterator[dict[str, tuple[int, ...]]]:
    """Concrete shapes to try, the likeliest first."""
    seen = []
    first_axes = {spec.shape[0] for spec in specs if spec.shape and len(spec.shape) > 1} - {None}
    short = all(
        s.shape is not None and sum(not isinstance(n, int) for n in s.shape[1:]) <= 1 for s in specs
    )
    frees = _FREE_SIZES + (_SOUND_LENGTHS if short else ())
    for free, channels, rows in itertools.product(frees, (3, 1, None), (batch, 1)):
        shapes = {}
        for spec in specs:
            declared = (None,) * 4 if spec.shape is None else spec.shape
            sizes = []
            for axis, size in enumerate(declared):
                if isinstance(size, int):
                    sizes.append(size)
                elif size in first_axes or (axis == 0 and len(declared) > 1):
                    sizes.append(rows)
                else:
                    sizes.append(channels if channels and axis == 1 and len(declared) > 3 else free)
            shapes[spec.name] = tuple(sizes)
        total = sum(np.prod(shape, dtype=float) for shape in shapes.values())
        if shapes not in seen and total <= _MOST_ELEMENTS:
            seen.append(shapes)
            yield shapes


def _array(spec: TensorSpec, shape: tuple[int, ...], turn: int, rng: np.random.Generator) -> Array:
    data: Array
    if spec.image is not None or spec.dtype == np.uint8:
        data = rng.integers(0, 256, shape)
    elif spec.dtype.kind == "b":
        data = rng.random(shape) < 0.5
    elif spec.dtype.kind in "iu":  # Mostly indices or counts, so they are kept small.
        data = rng.integers(*((0, 2), (0, 8), (1, 2))[turn % 3], shape)
    else:
        data = _DRAWS[turn](rng, shape)
    return np.asarray(data).astype(spec.dtype)


def generate(
    specs: Sequence[TensorSpec], run: Callable[[Tensors], Tensors], batch: int = 2
) -> list[dict[str, Array]]:
    """Feeds on which `run` gives finite results, with both values of each boolean; maybe none."""
    if any(spec.dtype.kind in "OSU" for spec in specs):
        return []
    for shapes in _sizings(specs, batch):
        flags = [s.name for s in specs if s.dtype.kind == "b" and np.prod(shapes[s.name]) == 1]
        flags = flags[:_MOST_FLAGS]
        found, ran = [], False
        for number, values in enumerate(itertools.product((True, False), repeat=len(flags))):
            good: list[dict[str, Array]] = []
            for turn in range(len(_DRAWS)):
                rng = np.random.default_rng([number, turn])
                feeds = {spec.name: _array(spec, shapes[spec.name], turn, rng) for spec in specs}
                feeds |= {n: np.full(shapes[n], v) for n, v in zip(flags, values, strict=True)}
                try:
                    outputs = run(feeds)
                except NormfoldError:
                    if ran or (turn < 2 and any(spec.dtype.kind in "iu" for spec in specs)):
                        continue
                    break  # The sizes are at fault.
                ran = True
                if all(np.isfinite(a).all() for a in outputs.values() if a.dtype.kind == "f"):
                    good.append(feeds)
                if len(good) == _RUNS:
                    break
            found += good
        if ran:
            return found
    return []
