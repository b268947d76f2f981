"""The devices that the layer's tests run on."""

import os

import cuda_on_cpu
import pytest

from normfold.runtime.errors import NormfoldError
from normfold.runtime.kernels.protocol import kernels_for

cuda_on_cpu.register()

GPU_DEVICES = ["gpu", "cuda", cuda_on_cpu.NAME]
DEVICES = ["reference", "cpu", *GPU_DEVICES]


def require(device):
    """The device's name. A missing one skips the test, or fails it if NORMFOLD_DEVICES names it."""
    try:
        kernels_for(device)
    except NormfoldError as error:
        if device in os.environ.get("NORMFOLD_DEVICES", "").split(","):
            raise
        pytest.skip(str(error))
    return device


def chosen(devices):
    """All of the devices, or those that NORMFOLD_DEVICES names, with commas between them."""
    names = os.environ.get("NORMFOLD_DEVICES")
    return [device for device in devices if not names or device in names.split(",")]
