"""CPU algorithms, on NumPy and SciPy."""
