from normfold.runtime.kernels.reference import open_kernels

__all__ = ["open_kernels"]
