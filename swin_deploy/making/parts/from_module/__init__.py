"""The tools for finding parts by submodule: reading its weights, and testing rules against a recorded call."""
