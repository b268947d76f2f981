"""Running an `.aimodel` on Apple's Core AI runtime.

From macOS 27 on that is the system's, with its compute units. Elsewhere it is the one in Apple's
wheel, which has only the CPU.
"""

import sys
from pathlib import Path

import numpy as np
import onnx_ir as ir

from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.base.types import Array, Tensors
from normfold.runtime.engines.session import Session, session_of
from normfold.runtime.formats.coreai.process import CoreAIProcess, require_coreai
from normfold.runtime.graph.interface import input_specs, output_specs
from normfold.runtime.graph.opaque import opaque_contents

_UNITS = {
    "auto": "all compute units", "cpu": "CPU",
    "gpu": "GPU preferred", "ane": "Neural Engine preferred",
}  # fmt: skip
_OFF_DEVICE = "Apple's runtime on this CPU, not a device"


def load(path: Path, model: ir.Model, device: str, threads: int = 0) -> Session:
    on_device, process = _is_on_device(device), CoreAIProcess()
    states = process.call(
        f"Cannot load {path}", "load", str(path), model.graph.name, device if on_device else None
    )
    if states:
        raise NormfoldError(f"Cannot run {path}: it keeps state ('{states[0]}') between runs.")
    inputs, outputs, contents = input_specs(model), output_specs(model), opaque_contents(model)
    assert contents is not None

    def execute(feeds: Tensors) -> dict[str, Array]:
        given = {spec.name: np.asarray(feeds[spec.name], order="C") for spec in inputs}
        results = process.call("The model failed to run", "run", given)
        return {spec.name: results[spec.name] for spec in outputs}

    engine = f"Core AI, {_UNITS[device] if on_device else _OFF_DEVICE}"
    return session_of(model, execute, engine, half=contents.half)


def describe(device: str) -> str:
    return "Core AI" if _is_on_device(device) else _OFF_DEVICE


def _is_on_device(device: str) -> bool:
    if device == "cuda":
        raise NormfoldError("Core AI files do not run on CUDA. Convert to .onnx for that.")
    require_coreai()
    if _has_devices():
        return True
    if device not in ("auto", "cpu"):
        raise NormfoldError(
            f"Cannot run on '{device}': Core AI's compute units need macOS 27. Leave the device "
            "out to run on the CPU."
        )
    return False


def _has_devices() -> bool:
    on_a_mac = sys.platform == "darwin"
    return on_a_mac and bool(CoreAIProcess().call("Cannot start Core AI", "has_devices"))
