"""The static rewrite: one input size pinned, and everything that depends on it precomputed."""
