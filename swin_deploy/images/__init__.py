"""Images: finding them, opening them and turning them into a model's input."""
