"""What a check is asked to compare."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import onnx_ir as ir

from normfold.converter.parity.interfaces import Interfaces
from normfold.runtime.base.files import StrPath
from normfold.runtime.base.types import Progress, Samples
from normfold.runtime.engines.session import Session, exact_session
from normfold.runtime.engines.table import engine_for
from normfold.runtime.formats.table import read_model
from normfold.runtime.graph.shapes import Shapes


@dataclass(frozen=True)
class Subject:
    """A model under comparison: its graph, and what runs it."""

    model: ir.Model
    session: Session


def as_reference(model: ir.Model) -> Subject:
    return Subject(model, exact_session(model, rounding=False))


def as_candidate(path: StrPath, device: str = "auto") -> Subject:
    """A saved file, read back."""
    engine, model = engine_for(path, device), read_model(path)
    return Subject(model, engine.load_for_check(Path(path), model, device))


@dataclass(frozen=True)
class Comparison:
    """Two models, and what the user has said about them.

    `samples` are as the reference takes them. `half` says that either model stores or computes in
    float16. `tolerances` go by the reference's output, with "" for all others. `shapes` lists
    sizes of the reference's inputs that the candidate accepts, the usual one first. `layers` asks
    for the figures of every layer.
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
