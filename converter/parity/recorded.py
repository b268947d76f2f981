"""Comparing a model with outputs that were recorded elsewhere."""

import os
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from normfold.converter.parity.metric import Tally, usual_tolerance
from normfold.converter.parity.results import Finding
from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.base.types import Progress, Samples
from normfold.runtime.engines.session import Session, plan_runs, stream
from normfold.runtime.samples.array_files import open_arrays
from normfold.runtime.samples.read import SampleSource
from normfold.runtime.samples.rows import LazyRows, in_memory

_LABELS = "labels"  # What a file of samples calls them, for `train`.


def replay(
    session: Session,
    samples: Samples,
    expected: SampleSource,
    half: bool,
    tolerances: Mapping[str, float],
    partial: bool,
    progress: Progress | None,
) -> Finding:
    recorded = _recorded(expected, session, partial)
    runs = plan_runs(session, samples)
    tallies = {name: Tally(name) for name in recorded}
    used = dict.fromkeys(recorded, 0)
    step = max(runs.size, 1)
    for index, actual in enumerate(stream(session, runs, progress)):
        count = min(step, runs.count - index * step)
        for name, rows in recorded.items():
            if len(runs) == 1:
                wanted = rows[...]
            else:
                start, used[name] = used[name], used[name] + len(actual[name])
                wanted = np.atleast_1d(rows[start : used[name]] if rows.shape else rows[...])
                if len(rows) < used[name] or (index == len(runs) - 1 and len(rows) > used[name]):
                    problem = f"the recording has {len(rows)} rows, for {runs.count} samples"
                    tallies[name].fail(problem)
            tallies[name].add(actual[name], wanted, index * step, count, count)
    usual = tolerances.get("", usual_tolerance(half))
    outputs = [tally.verdict(tolerances.get(name, usual)) for name, tally in tallies.items()]
    notes = [f"Output '{s.name}' has no recording." for s in session.outputs if s.name not in used]
    passed = all(output.passed for output in outputs)
    return Finding("passed" if passed else "failed", "", True, notes, runs.count, outputs)


def _recorded(expected: SampleSource, session: Session, partial: bool) -> dict[str, LazyRows]:
    """Rows by output name. A lone array, whatever its name, serves a model with one output.

    The inputs and the labels may be stored beside them.
    """
    if isinstance(expected, str | os.PathLike):
        arrays, holder = open_arrays(Path(expected)), f"'{expected}'"
    else:
        given = expected if isinstance(expected, Mapping) else {"": expected}
        arrays, holder = {key: in_memory(np.asarray(a)) for key, a in given.items()}, "`expected`"
    names = [spec.name for spec in session.outputs]
    beside = {_LABELS, *(key for spec in session.inputs for key in (spec.name, spec.alias))}
    keys = {s.name: key for s in session.outputs for key in (s.alias, s.name) if key in arrays}
    if len(arrays) == len(names) == 1 and beside.isdisjoint(arrays):
        keys = {names[0]: next(iter(arrays))}
    if not keys:
        raise NormfoldError(
            f"{holder} has no array named after an output ({', '.join(names)}); "
            f"it has {', '.join(arrays) or 'none'}."
        )
    faults = []
    if missing := [name for name in names if name not in keys]:
        faults.append(f"it has no recording of {', '.join(map(repr, missing))}")
    if strays := [key for key in arrays if key not in beside and key not in keys.values()]:
        faults.append(f"no output is called {', '.join(map(repr, strays))}")
    if faults and not partial:
        raise NormfoldError(
            f"{holder} does not match the model's outputs: {', and '.join(faults)}. "
            "Name each array after its output, or pass --partial to compare only those that match."
        )
    return {name: arrays[key] for name, key in keys.items() if key is not None}
