"""Prints, as JSON, what becomes of algosel's calls when PyTorch lacks each private name in turn.

Each name gets a forked process. It is put back once algosel has looked for it, as PyTorch itself needs it.
"""

import json
import multiprocessing
import re
from importlib import import_module
from operator import attrgetter
from pathlib import Path

import numpy as np
import torch

import algosel

ADAPTER = Path(algosel.__file__).parent / "backends/arrays/torch_internals.py"
PATHS = re.findall(r'(?:_find|_variable)\(\s*"((?:\w+\.)*_[\w.]+)"', ADAPTER.read_text())


def direct(layer, x):
    with torch.no_grad():
        plain = [algosel.conv2d(x, layer.weight, layer.bias) for _ in range(3)]
    return *plain, algosel.conv2d(x, layer.weight, layer.bias)


def routed(layer, x):
    with algosel.torch.enable(), algosel.options(algorithm="direct"), torch.no_grad():
        return layer(x), layer(x), torch.conv2d(x, layer.weight, layer.bias)


def traced(layer, x):
    reading = import_module("algosel.workloads.reading").Reading("layer")
    import_module("algosel.workloads.tracing").trace(reading, layer, x)
    assert reading.layers()
    return ()


def outcomes(path):
    holder, _, name = path.rpartition(".")
    try:
        holder = attrgetter(holder)(torch)
        value = vars(holder)[name]
    except (AttributeError, KeyError):  # a build for the CPU lacks some anyway
        pass
    else:
        delattr(holder, name)
        import_module("algosel.backends.arrays.torch_internals")
        setattr(holder, name, value)
    layer, x, found = torch.nn.Conv2d(2, 3, 3), torch.randn(1, 2, 5, 5), {}
    expected = layer(x)
    for use in (direct, routed, traced):
        try:
            assert all(torch.allclose(y, expected, atol=1e-5) for y in use(layer, x)), path
            found[use.__name__] = "right"
        except algosel.BackendError as error:
            found[use.__name__] = str(error)
        assert torch.equal(layer(x), expected), "PyTorch was left changed"
    return found


if __name__ == "__main__":
    torch.set_num_threads(1)
    algosel.conv2d(np.ones((1, 2, 5, 5), "float32"), np.ones((3, 2, 3, 3), "float32"))  # loads the model once
    import_module("algosel.workloads")
    import_module("torch._dynamo")  # slow, and any dispatch mode imports it
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        print(json.dumps(dict(zip(PATHS, pool.map(outcomes, PATHS, chunksize=1), strict=True))))
