"""What is particular to the device "cpu": its compiler, its threads and its raw addresses."""

import ctypes
import math
import mmap
import os
import platform
import subprocess
import sys

import numpy as np
import pytest
from norm_cases import assert_close, assert_matches_definition, make_data, make_layer

from normfold.runtime.graph.neurons import Neuron
from normfold.runtime.layer.kernels.cpu import calls, plan, stages, tracing

WALKS = [(8, 70, 30, 30), (8, 700, 7, 7), (900, 100, 5), (40_000, 6), (300, 1500)]


def results(layer, x, dy):
    y, state = layer.forward(x)
    grads = layer.backward(dy, state)
    return y, state.mean, state.variance, grads.x, grads.gamma, grads.beta, layer(x)


@pytest.fixture
def compilations(monkeypatch):
    """Starts with no stage compiled, and lists the stages that then are."""
    make_layer("cpu")(make_data((2, 5))[0])  # What runs the stages is compiled once for all.
    names, compile_ = [], tracing.Emitter.compiled
    caches = [calls._program, *filter(lambda f: hasattr(f, "cache_clear"), vars(stages).values())]

    def compiled(code):
        names.append(sys._getframe(1).f_code.co_name)
        return compile_(code)

    monkeypatch.setattr(tracing.Emitter, "compiled", compiled)
    for cache in caches:
        cache.cache_clear()
    yield names
    for cache in caches:
        cache.cache_clear()


def test_a_call_compiles_only_the_passes_that_it_makes(compilations):
    layer, (x, dy) = make_layer("cpu", 5, "relu"), make_data((3, 5, 50))
    layer(x)
    make_layer("cpu", 9, "relu")(make_data((2, 9, 8, 8))[0])
    assert compilations == ["normalise"]
    _, state = layer.forward(x)
    assert compilations == ["normalise", "moments"]
    layer.backward(dy, state, skip_x=True)
    assert compilations == ["normalise", "moments", "sums"]


PLAINER = [("haswell", "+avx2,+fma,+f16c"), ("x86-64", "")]


@pytest.mark.parametrize(
    "processor", PLAINER if platform.machine() in ("x86_64", "AMD64") else [("generic", "")]
)
def test_plainer_processors_get_code_of_their_own(compilations, monkeypatch, processor):
    triple = tracing.processor()[0]
    monkeypatch.setattr(tracing, "processor", lambda: (triple, *processor))
    for shape in ((3, 5, 70), (90, 5)):
        assert_matches_definition(make_layer("cpu", 5, "relu"), *make_data(shape), training=True)
    assert compilations.count("gradient") == 2


FIRST_USE = """
import os, resource, numpy as np, normfold

resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
layer = normfold.BatchNorm(normfold.BatchNormWeights(64, epsilon=0))
x = np.random.default_rng(0).standard_normal((8, 64, 30, 30), np.float32)
y = layer.forward(x)[0]
print(round(y.std(), 3), flush=True)
if not (child := os.fork()):
    os._exit(0 if (layer.forward(x)[0] == y).all() else 1)
print(os.waitpid(child, 0)[1])
"""


def test_a_first_use_needs_no_disk_and_survives_a_fork(tmp_path):
    nowhere = dict.fromkeys(("HOME", "XDG_CACHE_HOME", "TMPDIR"), str(tmp_path / "absent"))
    done = subprocess.run(
        [sys.executable, "-B", "-c", FIRST_USE],
        env=os.environ | nowhere | {"NUMBA_NUM_THREADS": "3"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert (done.returncode, done.stdout.split()) == (0, ["1.0", "0"]), done.stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("shape", WALKS, ids=str)
def test_no_bit_depends_on_the_number_of_threads(shape, monkeypatch):
    found = set()
    for threads in ("1", "2", "5"):
        monkeypatch.setenv("NUMBA_NUM_THREADS", threads)
        monkeypatch.setattr(
            "normfold.runtime.layer.layer.kernels_for", lambda _: calls.open_kernels()
        )
        arrays = results(make_layer("cpu", shape[1], "relu"), *make_data(shape))
        found.add(b"".join(array.tobytes() for array in arrays))
    assert len(found) == 1


def fenced(values, at_end):
    """A copy that starts or ends at a page which cannot be touched."""
    page = mmap.PAGESIZE
    room = -(-values.nbytes // page) * page
    memory = np.frombuffer(mmap.mmap(-1, room + 2 * page), np.uint8)
    protect = ctypes.CDLL(None).mprotect
    for fence in (0, page + room):
        assert not protect(ctypes.c_void_p(memory.ctypes.data + fence), ctypes.c_size_t(page), 0)
    start = page + (room - values.nbytes) * at_end
    copy = memory[start : start + values.nbytes].view(values.dtype).reshape(values.shape)
    copy[...] = values
    return copy


@pytest.fixture
def small_tasks(monkeypatch):
    """Small tensors are then cut up, shared out and streamed as large ones are."""
    for name in ("_CACHE_BYTES", "_TILE_BYTES", "_SMALLEST_TASK", "_LARGEST_TASK"):
        monkeypatch.setattr(plan, name, getattr(plan, name) // 64)
    monkeypatch.setattr(calls, "_STREAM_BYTES", 0)
    monkeypatch.setattr(calls, "_BYTES_A_THREAD", 1024)
    calls._program.cache_clear()
    yield
    calls._program.cache_clear()


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_any_shape_is_walked_whole_and_nothing_beyond_it_is_touched(small_tasks, dtype):
    rng = np.random.default_rng(0)
    for trial in range(60):
        shape = [int(2**power) for power in rng.dirichlet([0.7] * 3) * rng.uniform(6, 16)]
        shape[0] += 4
        shape[1] = -(-shape[1] // 16) * 16 if trial % 3 == 0 else shape[1]
        layer, (x, dy) = make_layer("cpu", shape[1], Neuron("elu")), make_data(shape, dtype)
        definition = layer.copy("reference")
        y, state = definition.forward(np.float64(x))
        expected = definition.backward(np.float64(dy), state)

        x, dy, out = (fenced(array, rng.random() < 0.7) for array in (x, dy, x))
        tolerance = {2: 2e-3, 4: 1e-4, 8: 1e-10}[x.itemsize]
        assert_close(layer(x, out), definition(np.float64(x)), tolerance)
        found, state = layer.forward(x, out=out)
        assert_close(found, y, tolerance)
        grads = layer.backward(dy, state, out)
        assert_close(grads.x, expected.x, tolerance)
        typical = math.sqrt(state.count)
        np.testing.assert_allclose(grads.gamma, expected.gamma, atol=1e-4 * typical, rtol=1e-4)
