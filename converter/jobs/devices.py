"""What this machine can run, and why the rest cannot."""

from dataclasses import dataclass

from normfold.runtime.base.devices import DEVICES
from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.engines import gpu_adapter
from normfold.runtime.engines.table import ENGINES
from normfold.runtime.formats.table import FORMATS
from normfold.runtime.layer.kernels.gpu import cuda
from normfold.runtime.layer.kernels.protocol import kernels_for


@dataclass(frozen=True)
class Device:
    """One use of one device. `detail` says what would run it, or why nothing can."""

    name: str
    use: str
    available: bool
    detail: str


def list_devices() -> list[Device]:
    uses = {f"{FORMATS[name].title} models": engine.describe for name, engine in ENGINES.items()}
    found = []
    for name in (name for name in DEVICES if name != "auto"):
        for use, describe in (*uses.items(), ("BatchNorm layer", _for_layer)):
            try:
                found.append(Device(name, use, True, describe(name)))
            except NormfoldError as error:
                found.append(Device(name, use, False, str(error)))
    return found


def _for_layer(device: str) -> str:
    if device == "ane":
        raise NormfoldError("The Neural Engine runs only whole models.")
    if device == "cpu":
        return "SIMD kernels, compiled by LLVM"
    kernels_for(device)  # Hardware that is there may still refuse to open.
    if device == "cuda":
        return f"CUDA kernels on {cuda.describe()}"
    return f"WGSL kernels on {gpu_adapter.describe(gpu_adapter.find_adapter())}"
