"""Gradient rules. Each emits ONNX nodes and returns one gradient for each input of its node."""
