"""What a check is asked to compare."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import onnx_ir as ir

from normfold.converter.parity.interfaces import Interfaces
from normfold.converter.sources.source import Source
from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.base.files import StrPath
from normfold.runtime.base.types import REAL, Progress, Samples
from normfold.runtime.engines.session import Session, exact_session, session_of
from normfold.runtime.engines.table import engine_for
from normfold.runtime.formats.table import read_model
from normfold.runtime.graph.interface import TensorSpec
from normfold.runtime.graph.shape_limits import input_limits, trial_shapes
from normfold.runtime.graph.shapes import Shapes

Tolerance = float | Mapping[str, float]
"""One limit for all outputs, or limits by output name."""


@dataclass(frozen=True)
class Subject:
    """A model under comparison: its graph, and what runs it."""

    model: ir.Model
    session: Session


def as_reference(source: Source) -> Subject:
    if source.reference is None:
        return Subject(source.model, exact_session(source.model, rounding=False))
    session = session_of(source.model, source.reference, "the source's own framework")
    return Subject(source.model, session)


def as_candidate(path: StrPath, device: str = "auto", source: ir.Model | None = None) -> Subject:
    """A saved file, read back. Weights that are the `source`'s bit for bit are held only once."""
    engine, model = engine_for(path, device), read_model(path)
    if source is not None:
        _share_weights(model.graph, source.graph)
    return Subject(model, engine.load_for_check(Path(path), model, device))


def _share_weights(graph: ir.Graph, source: ir.Graph) -> None:
    for name in graph.initializers.keys() & source.initializers.keys():
        ours, theirs = graph.initializers[name].const_value, source.initializers[name].const_value
        if isinstance(ours, ir.Tensor) and isinstance(theirs, ir.Tensor):
            alike = (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
            if alike and ours.tobytes() == theirs.tobytes():
                graph.initializers[name].const_value = theirs


@dataclass(frozen=True)
class Comparison:
    """Two models, and what the user has said about them.

    `samples` become feeds through `interfaces`. `half` says that either model stores or computes in
    float16. `tolerances` go by the reference's output, with "" for all others. `shapes` lists
    sizes of the reference's inputs that the candidate accepts, the usual one first. `layers` asks
    for the figures of every layer. `classes` are the true class names. With `strict`, a question
    that is unproved fails the verdict.
    """

    reference: Subject
    candidate: Subject
    interfaces: Interfaces
    samples: Samples | None
    half: bool
    tolerances: Mapping[str, float] = field(default_factory=dict)
    shapes: Sequence[Shapes] = ()
    layers: bool = False
    progress: Progress | None = None
    classes: Sequence[object] | None = None
    strict: bool = False


def shapes_to_try(candidate: Subject, interfaces: Interfaces, chosen: Shapes) -> list[Shapes]:
    """Every kind of size that the candidate accepts, for the inputs whose size is not `chosen`."""
    trials = trial_shapes(input_limits(candidate.model))
    shapes = [{**interfaces.reference_shapes(trial), **chosen} for trial in trials]
    return [shape for index, shape in enumerate(shapes) if shape not in shapes[:index]]


def resolve_tolerances(
    tolerance: Tolerance | None, outputs: Sequence[TensorSpec]
) -> dict[str, float]:
    """The user's limits under the outputs' own names, with "" for all others."""
    given = (
        {}
        if tolerance is None
        else tolerance
        if isinstance(tolerance, Mapping)
        else {"": tolerance}
    )
    names = {"": ""} | {name: spec.name for spec in outputs for name in (spec.alias, spec.name)}
    for name, limit in given.items():
        if not (isinstance(limit, REAL) and 0 <= limit < math.inf):
            raise NormfoldError(f"The tolerance must be a number of at least 0, not {limit}.")
        if name not in names:
            known = ", ".join(f"'{spec.name}'" for spec in outputs)
            raise NormfoldError(f"--tolerance names '{name}', but the outputs are {known}.")
    return {names[name]: float(limit) for name, limit in given.items()}
