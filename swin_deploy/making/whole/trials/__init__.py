"""Running a module to learn what no file states, and which of its submodules our parts reproduce."""
