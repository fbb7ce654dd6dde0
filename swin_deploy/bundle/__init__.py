"""The bundle on disk: each section of its manifest, and how it is opened and published."""
