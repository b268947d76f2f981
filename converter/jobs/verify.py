"""Checking a saved model against another, or against recorded outputs."""

from normfold.converter.parity.compare import compare
from normfold.converter.parity.comparison import Comparison, as_candidate, as_reference
from normfold.converter.parity.interfaces import match_interfaces
from normfold.converter.parity.recorded import replay
from normfold.converter.parity.results import Parity
from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.base.files import StrPath
from normfold.runtime.base.types import Progress
from normfold.runtime.formats.table import read_model
from normfold.runtime.graph.shapes import ShapeArgument, resolve_shapes
from normfold.runtime.samples.options import ImageOptions
from normfold.runtime.samples.read import SampleSource, read_samples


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
        session, half = subject.session, subject.session.half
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
        ours.session.half or theirs.session.half,
        tolerances,
        [resolve_shapes(shape, ours.session.inputs)],
        layers,
        progress,
    )
    return compare(comparison)
