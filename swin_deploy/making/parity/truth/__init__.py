"""Scoring the bundle and the reference against the right answers."""
