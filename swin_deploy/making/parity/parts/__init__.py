"""Checking each part of a graph by itself."""
