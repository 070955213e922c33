"""GPU algorithms. `<name>.py` plans the launches of `kernels/<name>.cu`."""
