"""What a choice needs of a model. It imports nothing heavier than NumPy."""
