"""Finding the parts of any model that our own nodes reproduce. No class name is trusted."""
