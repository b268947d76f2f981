"""Large convolutions and pools, and their gradients, by our own kernels over the whole batch."""
