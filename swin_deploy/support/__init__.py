"""Small helpers that every step uses: progress, files, and the number of cores."""
