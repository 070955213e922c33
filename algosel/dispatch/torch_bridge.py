"""The parts of algosel.torch that direct calls need. That is a layer above, so they are found by name.

A module of its own, because Dynamo runs an import statement but cannot trace `import_module`.
"""

from importlib import import_module

with_gradient = import_module("algosel.torch.autograd").Convolution.apply
in_graph = import_module("algosel.torch.operators").call
