"""What can be computed at export: windows, masks and position bias, and the sizes that a checkpoint can run."""
