"""Adapting and fine-tuning a graph: gradient rules, one executor, and the loops around it."""
