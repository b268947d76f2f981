"""The device "cuda-on-cpu": the real CUDA source and host code, with g++ in place of a GPU.

This module stands in for the few parts of CuPy that the back end calls. What passes here shows
that indexing, barriers and arithmetic are right. It is not a result from a GPU.
"""

import collections
import ctypes
import functools
import itertools
import shutil
import subprocess
import sys
import tempfile
import threading
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.layer.kernels import protocol
from normfold.runtime.layer.kernels.gpu.cuda import CudaKernels

NAME = "cuda-on-cpu"

# A GPU faults on a misaligned load, which a CPU would let pass.
FLAGS = (
    "-std=c++17 -shared -fPIC -pipe -fno-gnu-unique "
    "-fsanitize=alignment,bounds,integer-divide-by-zero -fno-sanitize-recover"
)

log = collections.deque(maxlen=1000)
"""The latest (kernel, stream), ("record", stream) and ("wait", stream), in order."""

_counter = itertools.count(1)


def register():
    protocol.DEVICES[NAME] = "cuda_on_cpu"
    sys.modules["normfold.runtime.layer.kernels.cuda_on_cpu"] = sys.modules[__name__]


def open_kernels():
    if sys.platform != "linux" or not shutil.which("g++"):
        raise NormfoldError("Running the CUDA source on the CPU needs Linux and g++.")
    return CudaKernels(sys.modules[__name__])


@functools.cache
def _build(source):
    header = Path(__file__).with_suffix(".h")
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, f"kernels{next(_counter)}.so")
        command = ["g++", *FLAGS.split(), "-include", header, "-xc++", "-", "-o", library]
        subprocess.run(command, input=source + "\nLAUNCHER\n", text=True, check=True)
        return ctypes.CDLL(str(library))


def RawKernel(code, name):
    library = _build(code)
    library.launch.restype = ctypes.c_bool

    def launch(grid, block, args, shared_mem, stream):
        (blocks,), (arguments,) = grid, args
        assert 0 < blocks < 2**31
        assert (block, shared_mem, arguments.size) == ((256,), 0, 1)
        assert arguments.nbytes >= ctypes.c_uint.in_dll(library, "argument_bytes").value
        log.append((name, stream.ptr))
        given = ctypes.c_void_p(arguments.ctypes.data)
        met = library.launch(library[name], given, blocks, next(_counter))
        assert met, f"the threads of {name} parted at a barrier"

    return SimpleNamespace(kernel=launch)


def _memory(array):
    return SimpleNamespace(ptr=array.ctypes.data, device_id=0, array=array)


class ndarray:
    def __init__(self, shape, dtype, memptr, strides):
        view = np.lib.stride_tricks.as_strided(memptr.array, shape, strides)
        self.shape, self.dtype, self.strides, self.flags = shape, dtype, strides, view.flags
        self.data, self._view = _memory(view), view

    def __getitem__(self, index):
        return _wrap(self._view[index])

    def transpose(self, *axes):
        return _wrap(self._view.transpose(*axes))

    def get(self):
        return self._view.copy()

    def __dlpack__(self, **options):
        return self._view.__dlpack__(**options)

    def __dlpack_device__(self):
        return 2, 0  # The first CUDA device.


def _wrap(view):
    return ndarray(view.shape, view.dtype, _memory(view), view.strides)


def empty(shape, dtype):
    return _wrap(np.full(shape, np.nan, dtype))


def asarray(values):
    return _wrap(np.array(values, order="C"))


def broadcast_to(array, shape):
    return _wrap(np.broadcast_to(array._view, shape))


def from_dlpack(given):
    return _wrap(np.from_dlpack(given))


class Stream:
    def __init__(self, non_blocking=False):
        self.ptr = next(_counter)

    def __enter__(self):
        _streams.append(self)
        return self

    def __exit__(self, *_):
        _streams.pop()

    def synchronize(self):
        pass


_streams = [SimpleNamespace(ptr=0)]

cuda = SimpleNamespace(
    Event=lambda disable_timing: SimpleNamespace(ptr=next(_counter)),
    Memory=lambda size: _memory(np.full(size // 4, np.nan, np.float32)),
    Stream=Stream,
    get_current_stream=lambda: _streams[-1],
    runtime=SimpleNamespace(
        getDevice=lambda: 0,
        eventRecord=lambda event, stream: log.append(("record", stream)),
        streamWaitEvent=lambda stream, event: log.append(("wait", stream)),
        streamIsCapturing=lambda stream: False,
        streamSynchronize=lambda stream: None,
        memcpyDefault=4,
        memcpyAsync=lambda target, source, size, kind, stream: ctypes.memmove(target, source, size),
    ),
)


@functools.cache
def _posing_tensor(torch):
    class Tensor(torch.Tensor):
        is_cuda = True

        def get_device(self):
            return 0

    return Tensor


def pose_as_gpu(torch, monkeypatch):
    """Let PyTorch's tensors in host memory pass for CUDA ones; returns a function to make one."""
    posing, empty = _posing_tensor(torch), torch.empty

    def posing_empty(*shape, device=None, **options):
        tensor = empty(*shape, **options)
        return tensor.as_subclass(posing) if device == torch.device("cuda", 0) else tensor

    # The kernels remember whose tensor came last, which must not outlive the pose.
    monkeypatch.setattr(protocol.kernels_for(NAME), "_caller", threading.local())
    monkeypatch.setattr(torch, "empty", posing_empty)
    monkeypatch.setattr(
        torch._C, "_cuda_getCurrentRawStream", lambda gpu: _streams[-1].ptr, raising=False
    )
    return lambda values: torch.tensor(values).as_subclass(posing)
