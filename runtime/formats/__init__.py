"""From bytes to a graph, for each file format."""
