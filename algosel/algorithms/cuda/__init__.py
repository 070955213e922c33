"""GPU algorithms. Each plans the launches of the files in kernels/ that bear its name."""
