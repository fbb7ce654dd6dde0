"""Parts: the pieces of a model that we write ourselves. `base.py` says what one is, and `kinds` has every kind."""
