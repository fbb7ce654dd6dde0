"""Judging a runner's outputs, with nothing but what a server has. The gate, `verify` and a first load share this."""
