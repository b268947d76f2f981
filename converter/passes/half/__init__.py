"""Narrowing a model to float16 without letting it overflow, vanish or drift."""
