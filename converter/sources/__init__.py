"""Sources that are not yet a graph: checkpoints and PyTorch models."""
