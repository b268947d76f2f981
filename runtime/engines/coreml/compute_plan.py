"""Core ML's own plan of which unit runs each op. It needs a Mac."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from normfold.runtime.formats.coreml import apple, features

FIRST_MACOS = (14, 4)

NEURAL_ENGINE = "Neural Engine"
_UNITS = {
    "MLNeuralEngineComputeDevice": NEURAL_ENGINE,
    "MLGPUComputeDevice": "GPU",
    "MLCPUComputeDevice": "CPU",
}


@dataclass(frozen=True)
class PlacedOp:
    """`reason` says why the op is off the Neural Engine; `cost` is its share by Core ML's guess."""

    name: str
    kind: str
    unit: str
    reason: str | None = None
    cost: float | None = None


def unit_name(device: Any) -> str:
    """Of an `MLComputeDevice`."""
    return _UNITS.get(type(device).__name__, "other unit")


def planned_ops(compiled: Path, spec: Any, units: Any) -> list[PlacedOp]:
    """`compiled` is the `.mlmodelc` of `spec`, and `units` a `ComputeUnit`."""
    plans = apple.coremltools().models.compute_plan.MLComputePlan
    plan = plans.load_from_path(str(compiled), units)
    origin, function = features.origin(spec), spec.description.defaultFunctionName or "main"
    return [
        PlacedOp(
            origin.name(name),
            kind,
            unit_name(usage.preferred_compute_device),
            _reason(usage),
            None if cost is None else cost.weight,
        )
        for name, kind, usage, cost in _steps(plan, plan.model_structure, function)
        if usage is not None  # A constant runs nowhere.
    ]


def _reason(usage: Any) -> str | None:
    if unit_name(usage.preferred_compute_device) == NEURAL_ENGINE:
        return None
    able = NEURAL_ENGINE in map(unit_name, usage.supported_compute_devices)
    return "Core ML prefers another unit" if able else "Core ML does not offer it there"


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
