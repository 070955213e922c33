"""The learned cost model. Dispatch needs only `store`, which imports nothing heavier than NumPy."""
