"""ML Programs: the ONNX reading of each MIL op, and the walk over a program."""
