"""Large convolutions and their gradients, run by our own kernels over the whole batch."""
