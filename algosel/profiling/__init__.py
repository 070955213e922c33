"""Where the time of a convolution goes: each launch, and the costs that only a first call pays."""
