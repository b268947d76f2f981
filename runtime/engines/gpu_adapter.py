"""The GPU that WebGPU would use, for ONNX Runtime's provider and for the layer's kernels."""

import functools
from typing import Any

from normfold.runtime.base.errors import NormfoldError

_APIS = {"D3D12": "Direct3D 12"}


@functools.cache
def find_adapter() -> Any:
    try:
        import wgpu
    except ImportError as error:
        raise NormfoldError("wgpu is missing: pip install 'normfold[gpu]'.") from error
    try:
        return wgpu.gpu.request_adapter_sync(power_preference="high-performance")
    except (RuntimeError, ValueError) as error:
        raise NormfoldError(
            "wgpu finds no Metal, Vulkan or Direct3D 12 adapter. Install the GPU's driver or, "
            "for a software adapter on Debian, mesa-vulkan-drivers and libvulkan1."
        ) from error


def is_software(adapter: Any) -> bool:
    return bool(adapter.info["adapter_type"] == "CPU")


def describe(adapter: Any) -> str:
    api = _APIS.get(adapter.info["backend_type"], adapter.info["backend_type"])
    kind = ", a software adapter that runs on the CPU" if is_software(adapter) else ""
    return f"{adapter.info['device']} through {api}{kind}"
