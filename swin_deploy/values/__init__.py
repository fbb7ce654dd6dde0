"""The plain values that the steps hand to each other. Nothing here imports a step."""
