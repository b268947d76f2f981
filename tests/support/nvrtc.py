"""NVIDIA's run-time compiler from its PyPI wheel, which needs no GPU or driver."""

import ctypes
import functools
import importlib.metadata

from layer_devices import lacking


@functools.cache
def _library():
    try:
        files = importlib.metadata.files("nvidia-cuda-nvrtc")
    except importlib.metadata.PackageNotFoundError:
        lacking("nvrtc", "needs the nvidia-cuda-nvrtc wheel")
    paths = {f.name.split(".so")[0]: str(f.locate()) for f in files if ".so" in f.name}
    ctypes.CDLL(paths["libnvrtc-builtins"], ctypes.RTLD_GLOBAL)
    return ctypes.CDLL(paths["libnvrtc"])


def compile_cuda(source, *options):
    """The PTX and the compiler's log. The options start with those that CuPy passes."""
    library, program = _library(), ctypes.c_void_p()
    assert not library.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"k.cu", 0, 0, 0)

    def fetch(what):
        size = ctypes.c_size_t()
        assert not getattr(library, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
        data = ctypes.create_string_buffer(size.value)
        assert not getattr(library, f"nvrtcGet{what}")(program, data)
        return data.value.decode()

    words = [word.encode() for word in ("--std=c++17", "-ftz=true", *options)]
    failed = library.nvrtcCompileProgram(
        program, len(words), (ctypes.c_char_p * len(words))(*words)
    )
    log = fetch("ProgramLog")
    assert not failed, log
    ptx = fetch("PTX")
    library.nvrtcDestroyProgram(ctypes.byref(program))
    return ptx, log
