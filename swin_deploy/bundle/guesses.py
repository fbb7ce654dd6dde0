"""What the loader assumed because no file stated it."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Literal, Self

from swin_deploy.bundle.parity_report import Basis

# What a wrong guess would change: what the model computes, what it is fed, or only how results are shown.
Topic = Literal["model", "pixels", "display"]


class Guess(str):
    """A sentence that ends with the flag that overrides it."""

    topic: Topic

    def __new__(cls, text: str, topic: Topic = "model") -> Self:
        guess = super().__new__(cls, text)
        guess.topic = topic
        return guess


def topic_of(guess: str) -> Topic:
    """Plain text counts as a guess about the model."""
    return guess.topic if isinstance(guess, Guess) else "model"


def basis_of(guesses: Iterable[str], own_module: bool, own_transform: bool) -> Basis:
    """The user's module tests the guesses about the model, and their transform those about the pixels."""
    untested: dict[Topic, bool] = {"model": not own_module, "pixels": not own_transform}
    shared = [topic for topic, holds in untested.items() if holds]
    return Basis(own_module, own_transform, sum(topic_of(guess) in shared for guess in guesses))
