"""From a graph or a file to numbers."""
