"""The tests in this folder that take `device` are the one suite that all kernels must pass."""

import pytest

from normfold.runtime.errors import NormfoldError
from normfold.runtime.kernels.protocol import kernels_for

DEVICES = ["reference", "cpu"]


@pytest.fixture(params=DEVICES)
def device(request):
    try:
        kernels_for(request.param)
    except NormfoldError as error:
        pytest.skip(str(error))
    return request.param
