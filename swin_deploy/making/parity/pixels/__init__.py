"""Checking our preprocessing against the user's own."""
