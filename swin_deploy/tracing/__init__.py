"""From a user's module to its parts and a graph of the rest: run it, match its submodules, and trace what is left."""
