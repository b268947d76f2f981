"""Checking a saved model against another, or against recorded outputs."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from normfold.converter.parity.compare import Comparison
from normfold.converter.parity.interfaces import match_interfaces
from normfold.converter.parity.metric import Tally, usual_tolerance
from normfold.converter.parity.results import Parity
from normfold.converter.parity.trials import Subject
from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.base.files import StrPath
from normfold.runtime.base.types import Array, Progress
from normfold.runtime.engines.session import (
    check_device,
    coreml_session,
    exact_session,
    load,
    plan_runs,
)
from normfold.runtime.formats.table import is_coreml, read_model
from normfold.runtime.graph.dtypes import uses_half
from normfold.runtime.graph.interface import TensorSpec
from normfold.runtime.graph.shapes import ShapeArgument, resolve_shapes
from normfold.runtime.samples.array_files import open_arrays
from normfold.runtime.samples.options import ImageOptions
from normfold.runtime.samples.read import SampleSource, read_samples


def as_reference(model: ir.Model) -> Subject:
    return Subject(model, exact_session(model, rounding=False))


def as_candidate(path: StrPath, device: str = "auto") -> Subject:
    """A saved file, read back. ONNX runs as written unless a device is named."""
    check_device(device)
    model = read_model(path)
    if is_coreml(path):
        return Subject(model, coreml_session(Path(path), model, device))
    if device != "auto":
        return Subject(model, load(path, device))
    return Subject(model, exact_session(model, rounding=True))


def _computes_in_half(path: StrPath, subject: Subject, device: str) -> bool:
    # Apple's GPU and Neural Engine run the older format in float16, whatever it stores.
    older = Path(path).suffix.lower() == ".mlmodel" and not subject.session.emulated
    return uses_half(subject.model) or (older and device != "cpu")


def verify(
    reference: StrPath,
    candidate: StrPath | None = None,
    *,
    inputs: SampleSource | None = None,
    expected: SampleSource | None = None,
    tolerance: float | None = None,
    layers: bool = False,
    shape: ShapeArgument | None = None,
    device: str = "auto",
    images: ImageOptions | None = None,
    progress: Progress | None = None,
) -> Parity:
    """Whether two model files compute the same thing; see `.passed`.

    With `expected`, one model is compared with outputs recorded for `inputs`. With `layers`, and
    whenever the outputs differ, the result names the first layer that diverges.
    """
    if tolerance is not None and not 0 <= tolerance < float("inf"):
        raise NormfoldError(f"The tolerance must be a number of at least 0, not {tolerance}.")
    if (candidate is None) == (expected is None):
        raise NormfoldError("Give two models, or one model with --inputs and --expected.")
    if candidate is None:
        if inputs is None or expected is None:
            raise NormfoldError("--expected needs the --inputs that it was recorded for.")
        if layers:
            raise NormfoldError("--layers needs a reference model: a recording has no layers.")
        return _replay(reference, inputs, expected, tolerance, device, images, progress)

    ours, theirs = as_reference(read_model(reference)), as_candidate(candidate, device)
    interfaces = match_interfaces(ours.model, theirs.model)
    comparison = Comparison(
        ours,
        theirs,
        None if inputs is None else interfaces.read(inputs, images),
        uses_half(ours.model) or _computes_in_half(candidate, theirs, device),
        tolerance,
        [resolve_shapes(shape, ours.session.inputs)],
        progress,
    )
    parity = comparison.outputs()
    return comparison.layers(parity) if layers or not parity.passed else parity


def _replay(
    path: StrPath,
    inputs: SampleSource,
    expected: SampleSource,
    tolerance: float | None,
    device: str,
    images: ImageOptions | None,
    progress: Progress | None,
) -> Parity:
    subject = as_candidate(path, device)
    session = subject.session
    samples = read_samples(inputs, session.inputs, images)
    recorded = _recorded(expected, session.outputs)
    count = plan_runs(session, samples).count
    actual = session.run(samples, progress)
    limit = usual_tolerance(_computes_in_half(path, subject, device))
    outputs = []
    for name, array in recorded.items():
        tally = Tally(name)
        tally.add(actual[name], array, 0, count, count)
        outputs.append(tally.verdict(limit if tolerance is None else tolerance))
    notes = [f"Output '{name}' has no recording." for name in actual if name not in recorded]
    passed = all(output.passed for output in outputs)
    return Parity(passed, True, session.engine, session.emulated, count, False, outputs, notes)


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
