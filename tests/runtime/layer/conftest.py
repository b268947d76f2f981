"""The tests in this folder that take `device` are the one suite that all kernels must pass."""

import pytest
from layer_devices import DEVICES, chosen, require


@pytest.fixture(params=chosen(DEVICES))
def device(request):
    return require(request.param)
