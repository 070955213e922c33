"""`direct_depthwise`: depthwise layers on the CUDA cores."""
