"""Measuring latency, load time and memory."""
