"""Passes: a graph and a small context in, a report out."""
