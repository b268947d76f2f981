"""`verify`: check a saved model against another, or against recorded outputs."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from normfold.converter.parity.compare import compare, verdict
from normfold.converter.parity.comparison import (
    Comparison,
    Tolerance,
    as_candidate,
    as_reference,
    resolve_tolerances,
    shapes_to_try,
)
from normfold.converter.parity.interface_check import check_recorded_interface
from normfold.converter.parity.interfaces import match_interfaces
from normfold.converter.parity.recorded import replay
from normfold.converter.parity.results import Finding, Parity
from normfold.converter.parity.streams import read_inputs
from normfold.converter.pipeline.decompress.verdict import check_allowing_for_compression
from normfold.converter.pipeline.detectors import like_candidate
from normfold.converter.pipeline.pins import pin_as_recorded
from normfold.converter.pipeline.results import results_as_recorded
from normfold.converter.sources.options import ImportOptions
from normfold.converter.sources.source import open_source
from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.base.files import StrPath
from normfold.runtime.base.types import Progress
from normfold.runtime.engines.preprocessing import check_image_files
from normfold.runtime.engines.session import take_samples
from normfold.runtime.engines.stateful import carrying
from normfold.runtime.graph.shapes import ShapeArgument, as_shapes, resolve_shapes
from normfold.runtime.samples.class_names import read_class_names
from normfold.runtime.samples.options import ImageOptions
from normfold.runtime.samples.read import SampleSource

_NO_GRAPH = Finding("unproved", "a recording has no inside to compare", checked=False)


def verify(
    reference: Any,
    candidate: StrPath | None = None,
    *,
    inputs: SampleSource | None = None,
    expected: SampleSource | None = None,
    partial: bool = False,
    tolerance: Tolerance | None = None,
    strict: bool = False,
    pair: Mapping[str, str] | None = None,
    classes: StrPath | Sequence[str] | Sequence[int] | None = None,
    layers: bool = False,
    shape: ShapeArgument | None = None,
    device: str = "auto",
    images: ImageOptions | None = None,
    trust: bool = False,
    example_inputs: Any = None,
    progress: Progress | None = None,
) -> Parity:
    """Whether a saved model computes what the reference does; see `.passed` and `.questions`.

    `reference` is a model file, a .pt2 with `trust`, or an `nn.Module` with `example_inputs`. With
    `expected`, it is the only model, and is compared with outputs recorded for `inputs`. `pair`
    gives the candidate's name for an input or output, and `classes` the true class names.
    """
    if (candidate is None) == (expected is None):
        raise NormfoldError("Give two models, or one model with --inputs and --expected.")
    names = read_class_names(Path(classes)) if isinstance(classes, str | os.PathLike) else classes
    if candidate is None:
        if inputs is None or expected is None:
            raise NormfoldError("--expected needs the --inputs that it was recorded for.")
        if layers or pair:
            raise NormfoldError("--layers and --pair need a reference model, not a recording.")
        saved = as_candidate(reference, device)
        session = carrying(saved.session, saved.model)
        limits = resolve_tolerances(tolerance, session.outputs)
        samples = take_samples(session, inputs, images)
        found = replay(
            session, samples, expected, session.half, limits, partial, progress, saved.model
        )
        return verdict(check_recorded_interface(session, names), _NO_GRAPH, found, saved, strict)

    importing = ImportOptions(trust=trust, example_inputs=example_inputs)
    opened = open_source(reference, importing, as_shapes(shape))
    theirs = as_candidate(candidate, device)
    ours = as_reference(results_as_recorded(pin_as_recorded(opened, theirs.model), theirs.model))
    ours = like_candidate(ours, theirs)
    interfaces = match_interfaces(ours.model, theirs.model, {"": images or ImageOptions()}, pair)
    given = (
        None
        if inputs is None
        else read_inputs(interfaces, ours.model, theirs.model, inputs, images)
    )
    if given is not None and not interfaces.images:
        check_image_files(ours.model, given, images)
    comparison = Comparison(
        ours,
        theirs,
        interfaces,
        given,
        ours.session.half or theirs.session.half,
        resolve_tolerances(tolerance, ours.session.outputs),
        shapes_to_try(theirs, interfaces, resolve_shapes(shape, ours.session.inputs)),
        layers,
        progress,
        names,
        strict,
    )
    return compare(comparison, check_allowing_for_compression)
