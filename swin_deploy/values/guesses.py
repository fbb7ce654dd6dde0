"""What the loader assumed because no file stated it."""

from __future__ import annotations

from typing import Literal, Self

# What a wrong guess would change: what the model computes, what it is fed, or only how results are shown.
Topic = Literal["model", "pixels", "display"]


class Guess(str):
    """A sentence that ends with the flag that overrides it."""

    topic: Topic

    def __new__(cls, text: str, topic: Topic = "model") -> Self:
        guess = super().__new__(cls, text)
        guess.topic = topic
        return guess


def is_about(guess: str, *topics: Topic) -> bool:
    """Plain text counts as a guess about the model."""
    return getattr(guess, "topic", "model") in topics
