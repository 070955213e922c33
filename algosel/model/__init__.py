"""The learned cost model. Dispatch needs only `lookup`, which imports nothing heavier than NumPy."""
