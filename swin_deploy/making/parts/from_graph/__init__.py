"""The tools for finding parts in a traced graph: editing it, walking it and running stretches of it."""
