"""The kinds of tensor that can stay on a GPU, each with the device that takes it."""

import functools
import sys
from types import SimpleNamespace

import cuda_on_cpu
import pytest
from layer_devices import GPU_DEVICES, chosen, lacking, require
from tools import need

from normfold.runtime.layer.kernels.gpu.wgsl import GpuArray

CUDA_DEVICES = [device for device in chosen(GPU_DEVICES) if device != "gpu"]


def wgsl_arrays(device, monkeypatch):
    return SimpleNamespace(put=GpuArray, get=GpuArray.numpy, permute=GpuArray.transpose)


def cupy_arrays(device, monkeypatch):
    cupy = sys.modules["cupy"] if device == "cuda" else cuda_on_cpu
    return SimpleNamespace(
        put=cupy.asarray,
        get=cupy.ndarray.get,
        permute=cupy.ndarray.transpose,
        broadcast=cupy.broadcast_to,
        stream=lambda: cupy.cuda.Stream(non_blocking=True),
    )


def torch_tensors(device, monkeypatch):
    torch = need("torch")
    if device == "cuda":
        if not torch.cuda.is_available():
            lacking(device, "needs a CUDA build of PyTorch")
        put, stream = functools.partial(torch.tensor, device="cuda"), torch.cuda.Stream
    else:
        put, stream = cuda_on_cpu.pose_as_gpu(torch, monkeypatch), cuda_on_cpu.Stream

    def get(tensor):
        assert tensor.is_cuda
        return tensor.cpu().numpy().copy()

    return SimpleNamespace(
        put=put, get=get, permute=torch.permute, broadcast=torch.broadcast_to, stream=stream
    )


def kinds(cases):
    @pytest.fixture(params=cases, ids=lambda case: f"{case[0]}-{case[1].__name__}")
    def fixture(request, monkeypatch):
        device, make = request.param
        return SimpleNamespace(device=require(device), **vars(make(device, monkeypatch)))

    return fixture


ON_CUDA = [(device, make) for device in CUDA_DEVICES for make in (cupy_arrays, torch_tensors)]

kind = kinds([(device, wgsl_arrays) for device in chosen(["gpu"])] + ON_CUDA)
cuda_kind = kinds(ON_CUDA)
cupy_kind = kinds([(device, cupy_arrays) for device in CUDA_DEVICES])
torch_kind = kinds([(device, torch_tensors) for device in CUDA_DEVICES])
