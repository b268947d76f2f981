"""Writing a model as a Core ML package."""
