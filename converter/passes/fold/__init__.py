"""Folding: one algebra of per-channel scale and shift."""
