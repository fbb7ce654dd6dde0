"""Tracing a module into a graph, with a placeholder for each submodule that we replace."""
