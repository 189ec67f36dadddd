"""Passes over the graph, one to a file. `pipeline` puts them in order."""
