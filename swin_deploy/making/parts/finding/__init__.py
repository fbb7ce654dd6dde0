"""The two finders of parts, by submodule and by graph, and the rewrites that prepare a graph for the second."""
