"""`direct_tiled`: thin layers from shared memory, on the CUDA cores."""
