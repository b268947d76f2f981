"""Weights and activations of 8 bits, so that layers compute in integers."""
