"""Where a model's ops run: Core ML's own plan on a Mac, and a forecast anywhere else."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from normfold.runtime.engines.coreml import native
from normfold.runtime.engines.coreml.compiling import compiled_model
from normfold.runtime.engines.coreml.compute_plan import PlacedOp, planned_ops
from normfold.runtime.engines.coreml.engine import is_program
from normfold.runtime.engines.coreml.forecast import forecast_notes, forecast_ops
from normfold.runtime.formats.coreml import package


@dataclass(frozen=True)
class Placement:
    """`forecast` is true where the answer is normfold's guess and not Core ML's plan."""

    forecast: bool
    counts: dict[str, int]
    ops: list[PlacedOp]
    notes: list[str]


def saved_placement(path: Path, model: ir.Model, device: str) -> Placement:
    """Of a Core ML file, as it was saved."""
    if not native.has_plans():
        return forecast_placement(model, typed=is_program(path))
    spec = package.read_spec(path)
    with native.reporting(f"plan '{path}'"):
        ops = planned_ops(compiled_model(path), spec, native.compute_units(device))
    return Placement(False, _counts(ops), ops, [])


def forecast_placement(model: ir.Model, typed: bool = False) -> Placement:
    """Unless `typed`, of the float16 package that the model would become."""
    ops = list(forecast_ops(model, typed=typed))
    return Placement(True, _counts(ops), ops, forecast_notes(model))


def _counts(ops: list[PlacedOp]) -> dict[str, int]:
    return dict(Counter(op.unit for op in ops).most_common())
