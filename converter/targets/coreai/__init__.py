"""Core AI's `.aimodel`, by way of coreai-onnx."""
