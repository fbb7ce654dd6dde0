"""Scoring results against the right answers, with no torch. `export`, `verify`, `compare` and `report` share it."""
