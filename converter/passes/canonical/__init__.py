"""The steps that bring a graph to canonical form."""
