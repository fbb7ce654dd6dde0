"""Proving that an artifact computes the same as the eager model."""
