"""From measurements to a model, and how well that chooses."""
