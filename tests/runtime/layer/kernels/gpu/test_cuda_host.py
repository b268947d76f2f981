"""What is particular to the device "cuda": streams, DLPack, and a missing CuPy or compiler."""

import sys
from types import SimpleNamespace

import cuda_on_cpu
import numpy as np
import pytest
from layer_devices import require
from norm_cases import make_data, make_layer
from tools import need

from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.layer.kernels.gpu import cuda

SHAPE = (4, 5, 6, 8)


def test_weights_pass_from_stream_to_stream(cuda_kind):
    layer, twin = (make_layer(cuda_kind.device, 5, "relu") for _ in range(2))
    x, dy = make_data(SHAPE)
    streams, kept = [cuda_kind.stream() for _ in range(4)], []
    for stream in streams:
        with stream:
            kept.append((cuda_kind.put(x), cuda_kind.put(dy)))

    for stream, batch in zip(streams, kept, strict=True):
        with stream:
            _, state = layer.forward(batch[0])
            layer.weights.update(state, layer.backward(batch[1], state))

    for _ in streams:
        _, state = twin.forward(x)
        twin.weights.update(state, twin.backward(dy, state))
    np.testing.assert_array_equal(layer(x), twin(x))


@pytest.mark.parametrize("library", ["cupy", "torch"])
def test_work_goes_to_the_callers_stream_after_it_has_waited_for_the_last(library, monkeypatch):
    layer, put = make_layer(require(cuda_on_cpu.NAME), 5, "relu"), cuda_on_cpu.asarray
    if library == "torch":
        put = cuda_on_cpu.pose_as_gpu(need("torch"), monkeypatch)
    x = put(make_data(SHAPE)[0])
    layer(x)
    cuda_on_cpu.log.clear()

    with cuda_on_cpu.Stream() as side:
        layer(x)
        layer(x)
    layer(x)

    assert list(cuda_on_cpu.log) == [
        *[("record", 0), ("wait", side.ptr), ("normalise", side.ptr), ("normalise", side.ptr)],
        *[("record", side.ptr), ("wait", 0), ("normalise", 0)],
    ]


def test_another_librarys_tensor_is_written_in_place_through_dlpack(cupy_kind):
    layer, (x, _) = make_layer(cupy_kind.device, 5, "relu"), make_data(SHAPE)
    array = cupy_kind.put(x)
    foreign = SimpleNamespace(
        __dlpack__=array.__dlpack__, __dlpack_device__=array.__dlpack_device__
    )
    np.testing.assert_array_equal(cupy_kind.get(layer(foreign)), layer(x))
    assert layer(foreign, out=foreign) is foreign
    np.testing.assert_array_equal(cupy_kind.get(array), layer(x))


def test_a_broadcast_tensor_can_be_read_but_not_written(cuda_kind):
    layer, (x, _) = make_layer(cuda_kind.device, 5, "relu"), make_data(SHAPE)
    spread = cuda_kind.broadcast(cuda_kind.put(x[:1]), SHAPE)
    np.testing.assert_array_equal(cuda_kind.get(layer(spread)), layer(x[[0] * 4]))
    with pytest.raises(NormfoldError, match="broadcast view"):
        layer(x, out=spread)


def test_pytorch_tensors_that_the_layer_cannot_take(torch_kind):
    import torch

    layer, x = make_layer(torch_kind.device, 5, "relu"), torch_kind.put(make_data(SHAPE)[0])
    with pytest.raises(NormfoldError, match=r"not torch\.bfloat16"):
        layer(x.bfloat16())
    with pytest.raises(NormfoldError, match="x has type float64"):
        layer(x.double())
    with pytest.raises(NormfoldError, match="detach"):
        layer(x.requires_grad_())
    with torch.no_grad():
        assert not layer(x).requires_grad


def test_a_pytorch_layer_keeps_the_channels_last_format(torch_kind):
    import torch

    layer, x = make_layer(torch_kind.device, 5, "relu"), torch_kind.put(make_data(SHAPE)[0])
    y = layer(x.contiguous(memory_format=torch.channels_last))
    assert y.is_contiguous(memory_format=torch.channels_last)
    np.testing.assert_allclose(torch_kind.get(y), torch_kind.get(layer(x)), atol=1e-6)


@pytest.mark.parametrize(
    ("call", "answer", "message"),
    [("getDevice", 1, "GPU 1 is current"), ("streamIsCapturing", True, "CUDA graph")],
)
def test_another_gpu_and_graph_capture_are_refused(call, answer, message, monkeypatch):
    layer, x = make_layer(require(cuda_on_cpu.NAME)), cuda_on_cpu.asarray(make_data(SHAPE)[0])
    monkeypatch.setattr(cuda_on_cpu.cuda.runtime, call, lambda *_: answer)
    with cuda_on_cpu.Stream(), pytest.raises(NormfoldError, match=message):
        layer(x)


def failing(message):
    def fail(*_):
        raise RuntimeError(message)

    return fail


@pytest.mark.skipif(sys.platform == "darwin", reason="CUDA is refused outright")
def test_each_missing_part_is_named(monkeypatch):
    runtime = cuda_on_cpu.cuda.runtime
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(NormfoldError, match=r"CuPy is missing.*normfold\[cuda\]"):
        cuda.open_kernels()

    monkeypatch.setitem(sys.modules, "cupy", cuda_on_cpu)
    monkeypatch.setattr(runtime, "getDeviceCount", failing("cudaErrorNoDevice"), raising=False)
    with pytest.raises(NormfoldError, match=r"no usable NVIDIA GPU.*cudaErrorNoDevice"):
        cuda.open_kernels()

    monkeypatch.setattr(runtime, "getDeviceCount", lambda: 1)
    monkeypatch.setattr(cuda_on_cpu, "RawKernel", failing("Failed to find CUDA headers"))
    with pytest.raises(NormfoldError, match=r"cannot compile.*CUDA headers"):
        cuda.open_kernels()
