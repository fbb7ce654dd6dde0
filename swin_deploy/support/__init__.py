"""Progress and text files, for every step."""
