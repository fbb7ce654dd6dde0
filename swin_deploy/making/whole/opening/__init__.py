"""Opening a whole model, and reading what its files and its objects state."""
