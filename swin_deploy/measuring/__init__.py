"""The commands that use both halves to measure a bundle: `bench`, `report` and `doctor --check`."""
