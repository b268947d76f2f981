"""The devices that the layer's tests run on."""

import os

import cuda_on_cpu
import pytest
from tools import missing

from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.layer.kernels.protocol import kernels_for

cuda_on_cpu.register()

# Mesa's software Vulkan would spend longer optimising the tests' shaders than running them.
os.environ.setdefault("GALLIVM_PERF", "nopt")

GPU_DEVICES = ["gpu", "cuda", cuda_on_cpu.NAME]
DEVICES = ["reference", "cpu", *GPU_DEVICES]


def require(device):
    """The device's name, once it is known to open."""
    try:
        kernels_for(device)
    except NormfoldError as error:
        lacking(device, str(error))
    return device


def lacking(device, reason):
    """Skip the test, or fail it if NORMFOLD_DEVICES names the device or CI should have it."""
    named = device in os.environ.get("NORMFOLD_DEVICES", "").split(",")
    (pytest.fail if named else pytest.skip if device == "cuda" else missing)(reason)


def chosen(devices):
    """All of the devices, or those that NORMFOLD_DEVICES names, with commas between them."""
    names = os.environ.get("NORMFOLD_DEVICES")
    return [device for device in devices if not names or device in names.split(",")]
