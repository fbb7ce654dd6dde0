"""The bundle on disk: its manifest, its stored samples, and how it is published."""
