"""Running a Core ML file: on Apple's runtime where there is one, and else by emulation."""

from dataclasses import replace
from pathlib import Path

import onnx_ir as ir

from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.base.types import Array, Tensors
from normfold.runtime.engines.coreml import native
from normfold.runtime.engines.ort import exact_runner
from normfold.runtime.engines.session import Session, session_of
from normfold.runtime.formats.coreml import package, suppression
from normfold.runtime.formats.coreml.read import stages
from normfold.runtime.graph.shape_limits import BATCH, check_feeds, shape_limits

_UNITS = {
    "auto": "all compute units", "cpu": "CPU", "gpu": "CPU and GPU", "ane": "CPU and Neural Engine",
}  # fmt: skip


def load(path: Path, model: ir.Model, device: str, threads: int = 0) -> Session:
    limits = {
        str(value.name): found
        for value in model.graph.inputs
        if (found := shape_limits(value)) is not None and value.shape is not None
        if not isinstance(value.shape[0], int) and value.shape[0] != BATCH
    }
    if _is_emulated(device):
        return replace(_emulated(model), _limits=limits)
    # Apple's GPU and Neural Engine run a NeuralNetwork in float16, whatever it stores.
    half = device != "cpu" and not is_program(path)
    run = native.load_native(path, model, device)
    return replace(session_of(model, run, f"Core ML, {_UNITS[device]}", half=half), _limits=limits)


def describe(device: str) -> str:
    if _is_emulated(device):
        return "emulated, by ONNX Runtime"
    native.compute_units(device)
    return "Core ML"


def is_program(path: Path) -> bool:
    """Whether the file is all ML Program, in which each op has the type that it computes in."""
    kinds = {stage.WhichOneof("Type") for stage in stages(package.read_spec(path))}
    return kinds <= {"mlProgram", suppression.KIND}


def _is_emulated(device: str) -> bool:
    if device == "cuda":
        raise NormfoldError("Core ML files do not run on CUDA. Convert to .onnx for that.")
    obstacle = native.why_unavailable()
    if obstacle is not None and device not in ("auto", "cpu"):
        raise NormfoldError(
            f"Cannot run on '{device}': {obstacle}. Leave the device out to emulate it."
        )
    return obstacle is not None


def _emulated(model: ir.Model) -> Session:
    emulate = exact_runner(model, rounding=True)

    def execute(feeds: Tensors) -> dict[str, Array]:
        check_feeds(model.graph.inputs, feeds)  # What Core ML would refuse, so does its stand-in.
        return emulate(feeds)

    return session_of(model, execute, "Core ML, emulated on the CPU", emulated=True)
