"""Batch-norm kernels for each device, behind one protocol."""
