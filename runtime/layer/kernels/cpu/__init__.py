"""The layer's kernels for the CPU, compiled by Numba."""

from normfold.runtime.layer.kernels.cpu.calls import open_kernels

__all__ = ["open_kernels"]
