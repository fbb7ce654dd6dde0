"""Fewer cases than a full product, for tests that take a second each."""


def in_turn(*axes):
    """Every value of every axis at least once: the longest is walked, and the others repeat beside it."""
    axes = [list(axis) for axis in axes]
    return [tuple(axis[index % len(axis)] for axis in axes) for index in range(max(map(len, axes)))]


def pairwise(first, second, third):
    """Every pair of the first two axes. The third rotates beside them."""
    third = list(third)
    return [(a, b, third[(i + j) % len(third)]) for i, a in enumerate(first) for j, b in enumerate(second)]
