"""A module made of a function, for models that a test writes in a line."""

from torch import nn


class Wrapped(nn.Module):
    """Its forward pass is `function(self, *inputs)`, and the `parts` are its attributes."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *inputs):
        return self.function(self, *inputs)
