"""NVIDIA's own compiler takes the CUDA source, and makes of it what the speed depends on."""

import re

import numpy as np
import pytest
from nvrtc import compile_cuda

from normfold.runtime.graph.neurons import NEURONS
from normfold.runtime.layer.kernels.gpu.memory import FLOAT16, FLOAT32, Variant
from normfold.runtime.layer.kernels.gpu.sources import cuda_source

WIDE_LOAD = re.compile(r"ld\.global(\.nc)?\.(v4\.\w32|v2\.\w64)")
WIDE_STORE = re.compile(r"st\.global\.(v4\.\w32|v2\.\w64)")
WRITING = ("normalise", "forward", "backward", "backward_fixed", "input_gradient")


def kernels_of(program):
    """The PTX of each kernel, once it has compiled for an H100 with no warning and no spill."""
    ptx, log = compile_cuda(cuda_source(program), "-arch=sm_90", "--ptxas-options=-v")
    assert "warning" not in log
    assert set(re.findall(r"(\d+) bytes (?:stack frame|spill)", log)) == {"0"}, log
    return {text.partition("(")[0]: text for text in ptx.split(".entry ")[1:]}


@pytest.mark.parametrize("grouped", [False, True], ids=["planes", "channels last"])
@pytest.mark.parametrize(("dtype", "width"), [(FLOAT32, 4), (FLOAT16, 8)], ids=str)
def test_tensors_move_sixteen_bytes_at_a_time(dtype, width, grouped):
    kernels = kernels_of(Variant("tiles", dtype, width, grouped, "relu"))
    for name in ("statistics", "gradient_sums", *WRITING):
        assert len(WIDE_LOAD.findall(kernels[name])) >= 4, name
        assert bool(WIDE_STORE.search(kernels[name])) == (name in WRITING), name


@pytest.mark.parametrize(
    ("program", "names"),
    [
        (Variant("vectors"), {"add", "pool", "update"}),
        (Variant("copy", np.dtype(np.float64), target=FLOAT16), {"copy"}),
    ],
    ids=["vectors", "copy"],
)
def test_the_other_programs_compile(program, names):
    assert set(kernels_of(program)) == names


def test_every_neuron_compiles_in_float32_for_the_oldest_gpu():
    """One probe for each, since whole programs would take a second apiece."""
    probes = []
    for name in NEURONS:
        source = cuda_source(Variant("tiles", neuron=name)).partition("typedef")[0]
        body = "v[0] = neuron(v[0], v[1], v[2], v[3]) + derivative(v[4], v[1], v[2], v[3]);"
        kernel = f"KERNEL try_{name}(float* v) {{ {body} }}"
        probes.append(f"namespace of_{name} {{ {source}\n{kernel} }}")

    ptx, log = compile_cuda("\n".join(probes), "-arch=sm_75", "--diag-suppress=177")

    assert not log
    assert ptx.count(".entry ") == len(NEURONS)
    assert ".f64" not in ptx  # A literal without its f would make it many times slower.
