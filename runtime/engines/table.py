"""What runs each format."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import onnx_ir as ir

from normfold.runtime.base.devices import DEVICES
from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.base.files import StrPath
from normfold.runtime.engines import coreai, detector, onnx_engine
from normfold.runtime.engines.coreml import engine as coreml_engine
from normfold.runtime.engines.coreml.placement import Placement, saved_placement
from normfold.runtime.engines.first_norms import has_norms
from normfold.runtime.engines.overflow import refusing_overflow
from normfold.runtime.engines.preprocessing import default_check
from normfold.runtime.engines.session import Session
from normfold.runtime.engines.stateful import carrying
from normfold.runtime.formats.table import format_of, read_model
from normfold.runtime.graph.safe_inputs import safe_inputs


@dataclass(frozen=True)
class Engine:
    """Each function of a file takes its path, its graph and a device.

    `load` also takes a number of threads. `load_for_check` hides no rounding and optimises nothing,
    where the engine has that choice, and takes and returns state like any other tensor.
    `describe` says what would run a model on a device, or raises.
    `placement` says which compute unit runs each op, for an engine that has several.
    """

    load: Callable[[Path, ir.Model, str, int], Session]
    load_for_check: Callable[[Path, ir.Model, str], Session]
    describe: Callable[[str], str]
    placement: Callable[[Path, ir.Model, str], Placement] | None = None
    keeps_state: bool = False
    """Whether the format keeps a model's state between runs, out of the caller's sight."""


ENGINES = {
    "onnx": Engine(onnx_engine.load, onnx_engine.load_for_check, onnx_engine.describe),
    "coreml": Engine(
        detector.load,
        detector.load,
        coreml_engine.describe,
        saved_placement,
        keeps_state=True,
    ),
    "coreai": Engine(coreai.load, coreai.load, coreai.describe),
}


def engine_for(path: StrPath, device: str = "auto") -> Engine:
    if device not in DEVICES:
        raise NormfoldError(f"There is no device '{device}'; choose from {', '.join(DEVICES)}.")
    return ENGINES[format_of(path).name]


def load(path: StrPath, device: str = "auto", *, threads: int = 0) -> Session:
    """Load a model file. A device asked for by name is used or refused.

    `threads` limits ONNX Runtime on the CPU; 0 means all cores.
    """
    engine = engine_for(path, device)
    return load_for_use(engine, Path(path), read_model(path), device, threads)


def load_for_use(engine: Engine, path: Path, model: ir.Model, device: str, threads: int) -> Session:
    """A session that refuses to return what float16's overflow or a wrong default has spoilt."""
    session, read = engine.load(path, model, device, threads), partial(read_model, path.resolve())
    if has_norms(model):
        session = replace(session, _check_images=default_check(read))
    if session.half:
        ranges = safe_inputs(model) or {}
        execute = refusing_overflow(session._execute, ranges, read, on_device=not session.emulated)
        session = replace(session, _execute=execute)
    return carrying(session, model) if engine.keeps_state else session
