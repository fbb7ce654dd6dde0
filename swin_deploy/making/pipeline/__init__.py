"""The steps in order: from a source to a bundle, and from a bundle to its engine."""
