"""Storing weights, and perhaps activations, in fewer bits."""
