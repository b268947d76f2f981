"""ONNX Runtime sessions on this machine's accelerators.

Left to itself, ONNX Runtime moves to the CPU when a provider fails to load, takes no op or fails
in a run. Here each of those is an error, and ops that stay on the CPU are counted and named.
"""

import contextlib
import functools
import platform
import sys
from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import onnx_ir as ir
import onnxruntime as ort

from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.engines import gpu_adapter
from normfold.runtime.engines.coreml import native
from normfold.runtime.engines.ort import open_session, reason, session_options
from normfold.runtime.formats.onnx.read import read_onnx
from normfold.runtime.graph.dtypes import uses_half

_CPU = "CPUExecutionProvider"
_CORE_ML = "CoreMLExecutionProvider"
_CUDA = "CUDAExecutionProvider"
_COPIES = ("MemcpyFromHost", "MemcpyToHost")

_PROBE = """
    <ir_version: 10, opset_import: ["": 17]>
    probe (float[1,1,2,2] x) => (float[1,1,2,2] y) { y = Relu(x) }"""


@dataclass(frozen=True)
class _Provider:
    """`plugin` is the device of a provider that is chosen through the session's options."""

    name: str
    label: str
    settings: dict[str, str]
    needs: str = "a working driver"
    plugin: Any = None


def _is_mac() -> bool:
    return sys.platform == "darwin"


def _require_neural_engine() -> None:
    if not (_is_mac() and platform.machine() == "arm64"):
        raise NormfoldError("The Neural Engine needs a Mac with Apple silicon and an arm64 Python.")
    native.compute_units("ane")  # A virtual machine has none, and the provider would not say.


def _core_ml(units: str, label: str, model_format: str = "MLProgram") -> _Provider:
    if _CORE_ML not in ort.get_available_providers():
        raise NormfoldError(
            "This build of ONNX Runtime has no Core ML provider. Install `onnxruntime` from PyPI."
        )
    settings = {"ModelFormat": model_format, "MLComputeUnits": units}
    return _Provider(_CORE_ML, f"Core ML provider on the {label}", settings)


def _neural_engine(model: ir.Model | Path) -> _Provider:
    _require_neural_engine()
    # A float32 ML Program never reaches the Neural Engine; a NeuralNetwork does, in float16.
    half = uses_half(read_onnx(model) if isinstance(model, Path) else model)
    label = "CPU and Neural Engine (float16)"
    return _core_ml("CPUAndNeuralEngine", label, "MLProgram" if half else "NeuralNetwork")


@functools.cache
def _webgpu_devices() -> list[Any]:
    """Cached because the plugin can be registered only once."""
    import onnxruntime_ep_webgpu as plugin

    def found() -> list[Any]:
        return [d for d in ort.get_ep_devices() if d.ep_name == plugin.get_ep_name()]

    if not found():  # The application may have registered it already.
        try:
            ort.register_execution_provider_library("normfold.webgpu", plugin.get_library_path())
        except Exception as error:
            raise NormfoldError(f"The WebGPU provider does not load: {reason(error)}.") from error
    return found()


def _gpu(model: ir.Model | Path) -> _Provider:
    if _is_mac():
        return _core_ml("CPUAndGPU", "CPU and GPU")
    if find_spec("onnxruntime_ep_webgpu") is None:
        raise NormfoldError("The WebGPU provider is missing: pip install 'normfold[gpu]'.")
    if not (devices := _webgpu_devices()):
        raise NormfoldError(
            "The WebGPU provider finds no GPU. Install its Vulkan or Direct3D 12 driver, or set "
            "ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER=1 to allow a software adapter."
        )
    # The provider lists graphics cards, but takes whichever adapter has a driver.
    software = devices[0].device.type == ort.OrtHardwareDeviceType.CPU
    with contextlib.suppress(NormfoldError):
        software = software or gpu_adapter.is_software(gpu_adapter.find_adapter())
    label = "WebGPU provider" + (" on a software adapter" if software else "")
    needs = "a GPU with a recent Vulkan or Direct3D 12 driver"
    return _Provider(devices[0].ep_name, label, {}, needs, devices[0])


def _cuda(model: ir.Model | Path) -> _Provider:
    if _is_mac():
        raise NormfoldError("CUDA does not run on a Mac; use the device 'gpu'.")
    if _CUDA not in ort.get_available_providers():
        raise NormfoldError(
            "This build of ONNX Runtime has no CUDA provider. With an NVIDIA GPU: "
            "pip uninstall onnxruntime, then pip install 'onnxruntime-gpu[cuda,cudnn]'."
        )
    with contextlib.redirect_stdout(sys.stderr):  # It prints what it cannot find.
        ort.preload_dlls()
    needs = "an NVIDIA GPU, its driver, and pip install 'onnxruntime-gpu[cuda,cudnn]'"
    # TF32 keeps ten bits of a float32, which is far outside the parity limit.
    return _Provider(_CUDA, "CUDA provider", {"use_tf32": "0"}, needs)


_PROVIDERS: dict[str, Callable[[ir.Model | Path], _Provider]] = {
    "gpu": _gpu,
    "ane": _neural_engine,
    "cuda": _cuda,
}


def _open(model: ir.Model | Path, provider: _Provider) -> ort.InferenceSession:
    options = session_options(optimise=True)
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    providers = None
    if provider.plugin is None:
        providers = [(provider.name, provider.settings), _CPU]
    else:
        options.add_provider_for_devices([provider.plugin], provider.settings)
    return open_session(model, optimise=True, providers=providers, options=options)


def _require_start(provider: _Provider) -> None:
    """Loading a trivial model tells a provider that is broken from a model that it refuses."""
    if not hasattr(ort.InferenceSession, "get_provider_graph_assignment_info"):
        raise NormfoldError(
            f"The {provider.label} needs ONNX Runtime 1.24.4 or later, which tells what it leaves "
            f"on the CPU; this is {ort.__version__}. On a Mac that takes Apple silicon and macOS "
            "14. Use the device 'cpu', or convert to .mlpackage."
        )
    failure = f"The {provider.label} does not start. It needs {provider.needs}."
    try:
        started = provider.name in _open(ir.from_onnx_text(_PROBE), provider).get_providers()
    except NormfoldError as error:
        raise NormfoldError(failure) from error
    if not started:
        raise NormfoldError(failure)


def onnx_session(model: ir.Model | Path, device: str) -> tuple[ort.InferenceSession, str]:
    """A session on "gpu", "ane" or "cuda", and in words what runs it."""
    try:
        provider = _PROVIDERS[device](model)
        _require_start(provider)
        session = _open(model, provider)
    except NormfoldError as error:
        raise NormfoldError(f"Cannot run on '{device}'. {error}") from error
    ops = [
        (part.ep_name, node.op_type)
        for part in session.get_provider_graph_assignment_info()
        for node in part.get_nodes()
        if node.op_type not in _COPIES
    ]
    left = [op for name, op in ops if name != provider.name]
    kinds = ", ".join(sorted(set(left)))
    if left and len(left) == len(ops):
        raise NormfoldError(
            f"Cannot run on '{device}'. The {provider.label} takes none of this model's ops "
            f"({kinds}) in their types and shapes. Use the device 'cpu'."
        )
    rest = f"; {len(left)} of {len(ops)} ops on the CPU ({kinds})" if left else ""
    return session, f"ONNX Runtime, {provider.label}{rest}"


def describe(device: str) -> str:
    provider = _PROVIDERS[device](ir.from_onnx_text(_PROBE))
    _require_start(provider)
    return f"ONNX Runtime, {provider.label}"
