"""Compiles, loads, launches and times CUDA kernels. Importing it starts nothing."""
