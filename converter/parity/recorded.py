"""Comparing a model with outputs that were recorded elsewhere."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from normfold.converter.parity.metric import Tally, usual_tolerance
from normfold.converter.parity.results import Finding
from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.base.types import Array, Progress, Samples
from normfold.runtime.engines.session import Session, plan_runs
from normfold.runtime.graph.interface import TensorSpec
from normfold.runtime.samples.array_files import open_arrays
from normfold.runtime.samples.read import SampleSource


def replay(
    session: Session,
    samples: Samples,
    expected: SampleSource,
    half: bool,
    tolerances: Mapping[str, float],
    partial: bool,
    progress: Progress | None,
) -> Finding:
    recorded = _recorded(expected, session.outputs)
    count = plan_runs(session, samples).count
    actual = session.run(samples, progress)
    outputs = []
    for name, array in recorded.items():
        tally = Tally(name)
        tally.add(actual[name], array, 0, count, count)
        outputs.append(tally.verdict(tolerances.get("", usual_tolerance(half))))
    notes = [f"Output '{name}' has no recording." for name in actual if name not in recorded]
    passed = all(output.passed for output in outputs)
    return Finding("passed" if passed else "failed", "", True, notes, count, outputs)


def _recorded(expected: SampleSource, specs: Sequence[TensorSpec]) -> dict[str, Array]:
    """Arrays by output name. A lone array, whatever its name, serves a model with one output."""
    arrays: Mapping[str, Any]
    if isinstance(expected, str | os.PathLike):
        arrays, holder = open_arrays(Path(expected)), f"'{expected}'"
    else:
        arrays, holder = expected if isinstance(expected, Mapping) else {"": expected}, "`expected`"
    if len(arrays) == len(specs) == 1:
        return {specs[0].name: np.asarray(*arrays.values())}
    keys = [(s.name, key) for s in specs for key in (s.alias, s.name) if key and key in arrays]
    if not keys:
        raise NormfoldError(
            f"{holder} has no array named after an output ({', '.join(s.name for s in specs)}); "
            f"it has {', '.join(arrays) or 'none'}."
        )
    return {name: np.asarray(arrays[key]) for name, key in keys}
