"""Checking a saved model against another, or against recorded outputs."""

from pathlib import Path

import onnx_ir as ir

from normfold.converter.parity.compare import compare
from normfold.converter.parity.comparison import Comparison, Subject
from normfold.converter.parity.interfaces import match_interfaces
from normfold.converter.parity.recorded import replay
from normfold.converter.parity.results import Parity
from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.base.files import StrPath
from normfold.runtime.base.types import Progress
from normfold.runtime.engines.session import (
    check_device,
    coreml_session,
    exact_session,
    load,
)
from normfold.runtime.formats.table import is_coreml, read_model
from normfold.runtime.graph.dtypes import uses_half
from normfold.runtime.graph.shapes import ShapeArgument, resolve_shapes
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
    partial: bool = False,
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
    tolerances = {} if tolerance is None else {"": tolerance}
    if candidate is None:
        if inputs is None or expected is None:
            raise NormfoldError("--expected needs the --inputs that it was recorded for.")
        if layers:
            raise NormfoldError("--layers needs a reference model: a recording has no layers.")
        subject = as_candidate(reference, device)
        session, half = subject.session, _computes_in_half(reference, subject, device)
        samples = read_samples(inputs, session.inputs, images)
        found = replay(session, samples, expected, half, tolerances, partial, progress)
        run = (session.engine, session.emulated, found.samples, False)
        return Parity(found.answer == "passed", True, *run, found.outputs, found.notes)

    ours, theirs = as_reference(read_model(reference)), as_candidate(candidate, device)
    interfaces = match_interfaces(ours.model, theirs.model)
    comparison = Comparison(
        ours,
        theirs,
        interfaces,
        None if inputs is None else interfaces.read(inputs, images),
        uses_half(ours.model) or _computes_in_half(candidate, theirs, device),
        tolerances,
        [resolve_shapes(shape, ours.session.inputs)],
        layers,
        progress,
    )
    return compare(comparison)
