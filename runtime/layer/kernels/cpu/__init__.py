"""The layer's kernels for the CPU, written as LLVM IR and compiled when a call first needs them."""

from normfold.runtime.layer.kernels.cpu.calls import open_kernels

__all__ = ["open_kernels"]
