"""From a user's module to a `Model`: open it, run trials on it, and trace it, in that order."""
