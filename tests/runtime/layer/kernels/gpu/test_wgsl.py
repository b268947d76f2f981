"""What is particular to the device "gpu": GpuArray, the command buffer and WebGPU's limits."""

import pickle

import numpy as np
import pytest
from layer_devices import require
from norm_cases import assert_close, make_data, make_layer

from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.engines import gpu_adapter
from normfold.runtime.layer.kernels.gpu import webgpu, wgsl
from normfold.runtime.layer.kernels.gpu.wgsl import GpuArray
from normfold.runtime.layer.layer import BatchNorm
from normfold.runtime.layer.weights import BatchNormWeights


@pytest.fixture(autouse=True)
def kernels():
    require("gpu")
    return wgsl.open_kernels()


def train(layer, x, dy, steps):
    for _ in range(steps):
        _, state = layer.forward(x)
        layer.weights.update(state, layer.backward(dy, state))


@pytest.mark.parametrize(
    "index", [1, (2, -1, 3), np.s_[::-1, 1:], np.s_[..., None, 1::3], np.s_[1, 1, 1:], np.s_[:0]]
)
def test_indexing_follows_numpy(kernels, index):
    for dtype in kernels.dtypes:
        values = make_data((3, 5, 7), dtype)[0]
        view = GpuArray(values)[index]
        np.testing.assert_array_equal(view.numpy(), values[index], strict=True)
        np.testing.assert_array_equal(view.transpose(), values[index].T)


def test_an_array_can_be_pickled():
    values = make_data((3, 5))[0]
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(GpuArray(values)[1:])), values[1:])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: GpuArray(np.ones(3)), "not float64"),
        (lambda: GpuArray(np.float32([])), "at least one value"),
        (lambda: GpuArray(np.float32([1, 2]))[[0]], "only numbers, slices"),
        (lambda: make_layer("reference")(GpuArray(np.ones((2, 5), np.float32))), "GpuArray"),
    ],
)
def test_mistakes_get_clear_errors(call, message):
    with pytest.raises(NormfoldError, match=message):
        call()


def test_many_training_steps_go_into_one_command_buffer(monkeypatch):
    import wgpu

    layer, (x, dy) = make_layer("gpu", 5, "relu"), map(GpuArray, make_data((9, 5, 1201)))
    layer(x).numpy()
    queue = wgpu.backends.wgpu_native.GPUQueue
    submit, submitted = queue.submit, []
    monkeypatch.setattr(queue, "submit", lambda *given: (submitted.append(1), submit(*given)))

    train(layer, x, dy, 20)
    assert not submitted
    wgsl.open_kernels().recorder.submit()

    assert len(submitted) == 1
    assert layer.weights.steps == 20


def test_a_run_longer_than_one_command_buffer_reuses_its_memory(kernels):
    layer, (x, dy) = make_layer("gpu", 5, "relu"), make_data((3, 5, 11))
    definition = layer.copy("reference")
    size = -(-x.nbytes // webgpu.ALIGNMENT) * webgpu.ALIGNMENT
    kernels.recorder.tensors.idle[size].clear()

    train(layer, GpuArray(x), GpuArray(dy), 150)

    train(definition, x, dy, 150)
    assert_close(layer(x), definition(x), 1e-4)
    assert len(kernels.recorder.tensors.idle[size]) <= 6


def test_recorded_work_and_weights_survive_the_heap_growing(kernels):
    layer, (x, dy) = make_layer("gpu", 5, "relu"), make_data((3, 5, 7, 7))
    expected = layer.backward(dy, layer.forward(x)[1])
    found = layer.backward(GpuArray(dy), layer.forward(GpuArray(x))[1])

    size = kernels.recorder.heap.size
    kernels.recorder.vectors.take(size)

    assert kernels.recorder.heap.size > size
    np.testing.assert_array_equal(found.gamma, expected.gamma)
    np.testing.assert_array_equal(layer(x), make_layer("gpu", 5, "relu")(x))


def test_the_kernels_need_no_optional_feature_and_only_webgpus_default_limits():
    """Every Metal, Vulkan and Direct3D 12 adapter has these."""
    adapter = gpu_adapter.find_adapter()
    defaults = {
        "max-storage-buffer-binding-size": 128 << 20,
        "max-buffer-size": 256 << 20,
        "max-storage-buffers-per-shader-stage": 8,
        "max-compute-invocations-per-workgroup": 256,
        "max-compute-workgroup-size-x": 256,
        "max-compute-workgroup-storage-size": 16384,
        "max-compute-workgroups-per-dimension": 65535,
        "min-storage-buffer-offset-alignment": 256,
        "min-uniform-buffer-offset-alignment": 256,
    }

    class Plain:
        features = ()

        def request_device_sync(self, required_features):
            assert not required_features
            return adapter.request_device_sync(required_limits=defaults)

    plain, (x, dy) = wgsl.WgslKernels(Plain()), make_data((9, 5, 1200))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("normfold.runtime.layer.layer.kernels_for", lambda device: plain)
        layer = BatchNorm(BatchNormWeights(5), "relu", device="gpu")
    definition = layer.copy("reference")

    for each in (layer, definition):
        train(each, x, dy, 2)

    assert_close(layer(x), definition(x), 1e-5)
    with pytest.raises(NormfoldError, match="this device takes float32"):
        layer(np.float16(x))
    with pytest.raises(NormfoldError, match="more than this adapter's limit of 268,435,456"):
        layer(np.broadcast_to(np.float32(0), (1 << 24, 5)))
