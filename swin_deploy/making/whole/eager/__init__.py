"""Running the user's module in PyTorch, watching what it does, and leaving it as it was."""
