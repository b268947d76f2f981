"""Timing several models side by side."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.base.types import Array, Progress
from normfold.runtime.engines.coreml.placement import Placement
from normfold.runtime.engines.session import Session
from normfold.runtime.engines.table import engine_for, load
from normfold.runtime.formats.table import read_model
from normfold.runtime.graph.shape_limits import usual_shapes
from normfold.runtime.graph.shapes import Shapes, resolve_shapes, with_sizes
from normfold.runtime.samples.batching import plan
from normfold.runtime.samples.generated import generate
from normfold.runtime.samples.options import ImageOptions
from normfold.runtime.samples.read import SampleSource, read_samples

_BLOCK = 5


@dataclass(frozen=True)
class Timing:
    """`speedup` is the first model's median over this one's."""

    model: Path
    engine: str
    emulated: bool
    shapes: dict[str, tuple[int, ...]]
    load_ms: float
    median_ms: float
    p90_ms: float
    speedup: float
    placement: Placement | None


def time_models(
    paths: Sequence[Path],
    *,
    device: str,
    threads: int,
    runs: int,
    inputs: SampleSource | None,
    images: ImageOptions,
    shape: Shapes,
    progress: Progress,
) -> list[Timing]:
    """The models take turns, a few runs at a time, so that all meet the same conditions."""
    sessions, loads, feeds = [], [], []
    for path in paths:
        start = time.perf_counter()
        sessions.append(load(path, device, threads=threads))
        loads.append(time.perf_counter() - start)
        feeds.append(_one_run(path, sessions[-1], inputs, images, shape))
    times: list[list[float]] = [[] for _ in paths]
    for done in range(0, runs, _BLOCK):
        for session, feed, record in zip(sessions, feeds, times, strict=True):
            session.run(feed)  # Untimed: the caches and the cores are still the last model's.
            for _ in range(min(_BLOCK, runs - done)):
                start = time.perf_counter()
                session.run(feed)
                record.append(time.perf_counter() - start)
        progress(len(times[0]), runs)
    return [
        Timing(
            path,
            session.engine,
            session.emulated,
            {name: array.shape for name, array in feed.items()},
            1000 * loaded,
            1000 * float(np.median(record)),
            1000 * float(np.percentile(record, 90)),
            float(np.median(times[0]) / np.median(record)),
            _placement(path, session, device),
        )
        for path, session, feed, loaded, record in zip(
            paths, sessions, feeds, loads, times, strict=True
        )
    ]


def _placement(path: Path, session: Session, device: str) -> Placement | None:
    find = engine_for(path).placement
    return None if find is None or session.emulated else find(path, read_model(path), device)


def _one_run(
    path: Path, session: Session, inputs: SampleSource | None, images: ImageOptions, shapes: Shapes
) -> dict[str, Array]:
    if inputs is not None:
        return plan(session.inputs, read_samples(inputs, session.inputs, images), 1).batch(0).feeds
    usual = usual_shapes(read_model(path))
    chosen = usual | resolve_shapes(shapes, session.inputs)
    specs = [with_sizes(spec, chosen.get(spec.name)) for spec in session.inputs]
    if not (found := generate(specs, session.run, batch=1)):
        raise NormfoldError(f"No generated input runs on {path}; give --inputs or --shape.")
    return found[0]
