"""Where a model's ops run: Core ML's own plan on a Mac, and a forecast anywhere else."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from normfold.runtime.base.files import StrPath
from normfold.runtime.engines.coreml import native
from normfold.runtime.engines.coreml.compiling import compiled_model
from normfold.runtime.engines.coreml.compute_plan import PlacedOp, planned_ops
from normfold.runtime.engines.coreml.forecast import forecast_notes, forecast_ops
from normfold.runtime.formats.coreml import package
from normfold.runtime.formats.coreml.read import stages
from normfold.runtime.formats.table import is_coreml


@dataclass(frozen=True)
class Placement:
    """`forecast` is true where the answer is normfold's guess and not Core ML's plan."""

    forecast: bool
    counts: dict[str, int]
    ops: list[PlacedOp]
    notes: list[str]


def placement(path: StrPath, model: ir.Model, device: str = "auto") -> Placement:
    """For an ONNX file, a forecast for the float16 package that it would become."""
    path = Path(path)
    spec = package.read_spec(path) if is_coreml(path) else None
    if spec is not None and native.has_plans():
        with native.reporting(f"plan '{path}'"):
            ops = planned_ops(compiled_model(path), spec, native.compute_units(device))
        return Placement(False, _counts(ops), ops, [])
    typed = spec is not None and all(stage.HasField("mlProgram") for stage in stages(spec))
    ops = list(forecast_ops(model, typed=typed))
    return Placement(True, _counts(ops), ops, forecast_notes(model))


def _counts(ops: list[PlacedOp]) -> dict[str, int]:
    return dict(Counter(op.unit for op in ops).most_common())
