"""Times `conv2d` beside PyTorch's convolution. Only the measuring process imports PyTorch."""
