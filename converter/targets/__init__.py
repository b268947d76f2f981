"""From a graph to bytes, for each file format."""
