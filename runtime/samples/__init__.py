"""Samples, labels and class names, read from the files that people keep them in."""
