"""Finding parts by submodule: reading a submodule's weights, and keeping the rules that reproduce it."""
