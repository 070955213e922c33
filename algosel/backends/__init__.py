"""What runs a plan: CUDA, the CPU, and the array libraries that hold the data."""
