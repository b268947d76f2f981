"""Where a model's ops run: Core ML's own plan on a Mac, and a forecast anywhere else."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx_ir as ir

from normfold.runtime.coreml import apple, features, native, package
from normfold.runtime.coreml.compiling import compiled_model
from normfold.runtime.coreml.forecast import forecast_notes, forecast_ops
from normfold.runtime.coreml.read import stages
from normfold.runtime.files import StrPath
from normfold.runtime.models import is_coreml

NEURAL_ENGINE = "Neural Engine"

_UNITS = {
    "MLNeuralEngineComputeDevice": NEURAL_ENGINE,
    "MLGPUComputeDevice": "GPU",
    "MLCPUComputeDevice": "CPU",
}
_FIRST_WITH_PLANS = (14, 4)


@dataclass(frozen=True)
class PlacedOp:
    """`reason` says why the op is off the Neural Engine; `cost` is its share by Core ML's guess."""

    name: str
    kind: str
    unit: str
    reason: str | None = None
    cost: float | None = None


@dataclass(frozen=True)
class Placement:
    """`forecast` is true where the answer is normfold's guess and not Core ML's plan."""

    forecast: bool
    counts: dict[str, int]
    ops: list[PlacedOp]
    notes: list[str]


def placement(path: StrPath, model: ir.Model, device: str = "auto") -> Placement:
    """For an ONNX file, a forecast for the float16 package that it would become."""
    spec = package.read_spec(Path(path)) if is_coreml(path) else None
    planned = spec is not None and native.macos_version() >= _FIRST_WITH_PLANS
    if planned and native.why_unavailable() is None:
        ops, notes = _planned(Path(path), spec, device), []
    else:
        planned = False
        typed = spec is not None and all(stage.HasField("mlProgram") for stage in stages(spec))
        ops = [
            PlacedOp(name, kind, NEURAL_ENGINE if reason is None else "GPU or CPU", reason)
            for name, kind, reason in forecast_ops(model, typed=typed)
        ]
        notes = forecast_notes(model)
    return Placement(not planned, dict(Counter(op.unit for op in ops).most_common()), ops, notes)


def _planned(path: Path, spec: Any, device: str) -> list[PlacedOp]:
    origin, function = features.origin(spec), spec.description.defaultFunctionName or "main"
    ops = []
    with native.reporting(f"plan '{path}'"):
        plans = apple.coremltools().models.compute_plan.MLComputePlan
        plan = plans.load_from_path(str(compiled_model(path)), native.compute_units(device))
        for name, kind, usage, cost in _steps(plan, plan.model_structure, function):
            if usage is None:  # A constant runs nowhere.
                continue
            unit = _unit(usage.preferred_compute_device)
            able = NEURAL_ENGINE in map(_unit, usage.supported_compute_devices)
            reason = "Core ML prefers another unit" if able else "Core ML does not offer it there"
            share = None if cost is None else cost.weight
            why = None if unit == NEURAL_ENGINE else reason
            ops.append(PlacedOp(origin.name(name), kind, unit, why, share))
    return ops


def _steps(plan: Any, structure: Any, function: str) -> Iterator[tuple[str, str, Any, Any]]:
    """The name, kind, device usage and cost of each op or layer."""
    if structure.program is not None:
        for op in structure.program.functions[function].block.operations:
            yield (
                op.outputs[0].name if op.outputs else "",
                op.operator_name.rpartition(".")[2],  # It may be "ios17.conv".
                plan.get_compute_device_usage_for_mlprogram_operation(op),
                plan.get_estimated_cost_for_mlprogram_operation(op),
            )
    elif structure.neuralnetwork is not None:
        for layer in structure.neuralnetwork.layers:
            usage = plan.get_compute_device_usage_for_neuralnetwork_layer(layer)
            yield layer.name, layer.type, usage, None
    elif structure.pipeline is not None:
        for _, stage in structure.pipeline.sub_models:
            yield from _steps(plan, stage, "main")


def _unit(device: Any) -> str:
    return _UNITS.get(type(device).__name__, "another unit")
