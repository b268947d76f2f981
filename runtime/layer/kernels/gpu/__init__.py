"""What the WGSL and CUDA back ends are made of: shared host code, and the kernels of each."""
