"""Comparing a model with outputs that were recorded elsewhere."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx_ir as ir

from normfold.converter.parity.judge import Judge, Scores, finding_on_samples
from normfold.converter.parity.metric import Tally, usual_tolerance
from normfold.converter.parity.parts import Parts
from normfold.converter.parity.results import Finding
from normfold.converter.parity.trials import Trial
from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.base.types import Progress, Samples, Tensors
from normfold.runtime.engines.session import Session, plan_runs, stream
from normfold.runtime.graph.suppression import SAMPLE
from normfold.runtime.samples.array_files import open_arrays
from normfold.runtime.samples.read import SampleSource
from normfold.runtime.samples.rows import LazyRows, in_memory

_USUAL = 32  # The most runs that show how far the operands of choices vary.
_LABELS = ("label", "labels")  # A file of samples often holds them too.


def replay(
    session: Session,
    samples: Samples,
    expected: SampleSource,
    half: bool,
    tolerances: Mapping[str, float],
    partial: bool,
    progress: Progress | None,
    model: ir.Model | None = None,
) -> Finding:
    """`model` is the session's graph, which tells the outputs' parts and where ties may lie."""
    recorded, runs = _recorded(expected, session, partial), plan_runs(session, samples)
    limit = tolerances.get("", usual_tolerance(half))
    usual = (runs.batch(index).feeds for index in range(0, len(runs), len(runs) // _USUAL + 1))
    # A detector's graph ends before its suppression, so it does not describe the outputs.
    judge = None if model is None or session.suppression else Judge(model, limit, True, usual)
    scores, used = Scores({name: Tally(name) for name in recorded}), dict.fromkeys(recorded, 0)
    for index, outputs in enumerate(stream(session, runs, progress)):
        batch, wanted = runs.batch(index), {}
        for name, rows in recorded.items():
            start, used[name] = used[name], used[name] + len(np.atleast_1d(outputs[name]))
            whole = len(runs) == 1 or not rows.shape
            wanted[name] = np.asarray(rows[...] if whole else rows[start : used[name]])
            left = len(rows) - used[name]
            if len(runs) > 1 and (left < 0 or (left and index == len(runs) - 1)):
                problem = f"the recording has {len(rows)} rows, for {runs.count} samples"
                scores.tallies[name].fail(problem)
        trial = Trial(batch.feeds, batch.feeds, index * max(runs.size, 1), batch.count, batch.size)
        _add_run(scores, judge, trial, outputs, wanted)
    found = finding_on_samples(
        [tally.verdict(tolerances.get(name, limit)) for name, tally in scores.tallies.items()],
        scores,
        runs.count,
    )
    unrecorded = [spec.name for spec in session.outputs if spec.name not in recorded]
    return replace(found, notes=[f"Output '{name}' has no recording." for name in unrecorded])


def _add_run(
    scores: Scores, judge: Judge | None, trial: Trial, actual: Tensors, recorded: Tensors
) -> None:
    parts = dict.fromkeys(recorded, Parts())
    if judge is not None:
        parts = judge.parts(trial.candidate)
        actual = judge.settle(scores, trial, actual, recorded, parts)
    for name, array in recorded.items():
        # The graph is the one in question, and may have folded its joins into one layer.
        own = replace(parts[name], mixed=parts[name].labels is None and not any(parts[name].floors))
        scores.tallies[name].add(actual[name], array, trial.first, trial.count, trial.count, own)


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
    beside = {*_LABELS, *(key for spec in session.inputs for key in (spec.name, spec.alias))}
    beside |= {SAMPLE} if session.suppression else set()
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
