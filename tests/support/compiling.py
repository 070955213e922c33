"""Runs the compiler back end without Inductor's slow code generation: the graph runs as it is."""

from collections import Counter
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch
from torch import nn
from torch._inductor import config
from torch._inductor.fx_passes import freezing_patterns, joint_graph

import algosel.torch  # noqa: F401
from algosel.backends.arrays import inductor_internals
from algosel.torch.compiler import operators
from tests.support.wrapped import Wrapped

_UNSEEN = {"dense", "permute", "reshape", "getitem", "sym_size"}  # these move no data, or only if they must
TOLERANCES = {torch.float32: 1e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


class Net(Wrapped):
    """In evaluation mode."""

    def __init__(self, function, **parts):
        super().__init__(function, **parts)
        self.eval()


def conv(c=4, k=4, **options):
    return nn.Conv2d(c, k, 3, **{"padding": 1} | options)


def batch_norm(channels, rank=2):
    norm = getattr(nn, f"BatchNorm{rank}d")(channels)
    for each, low, high in ((norm.weight, -2, 2), (norm.bias, -1, 1), (norm.running_var, 0.5, 2)):
        each.data.uniform_(low, high)
    norm.running_mean.normal_()
    return norm


def assert_alike(actual, expected, dtype=torch.float32):
    for ours, theirs in zip(
        *([each] if torch.is_tensor(each) else each for each in (actual, expected)), strict=True
    ):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        assert all(
            n == 1 or a == b for n, a, b in zip(ours.shape, ours.stride(), theirs.stride(), strict=True)
        )
        assert (ours.double() - theirs.double()).norm() <= TOLERANCES[dtype] * theirs.double().norm()


class Graphs(list):
    """The graphs that the pass has left."""

    @property
    def calls(self):
        """Of algosel's, each as its recipe and whether it has a residual."""
        found = []
        for node in self._nodes():
            if node.target is operators.LAYER:
                found.append((operators.recipe_of(node.args[4]), node.args[3] is not None))
            elif node.args[:1] == (operators.IN_PLACE,):
                found.append((operators.recipe_of(node.kwargs["recipe"]), True))
        return found

    @property
    def epilogues(self):
        return [(recipe.activation, residual) for recipe, residual in self.calls]

    @property
    def others(self):
        """How often each other operator is left."""
        names = (node.target.__name__.partition(".")[0] for node in self._nodes())
        return Counter(name for name in names if name not in {"layer", *_UNSEEN})

    def _nodes(self):
        return [node for module in self for node in module.graph.nodes if node.op == "call_function"]


@contextmanager
def without_packing():
    """As on a GPU, freezing leaves linear layers as they are."""
    with ExitStack() as patches:
        for patterns in freezing_patterns.pass_patterns:
            patches.enter_context(mock.patch.object(patterns, "apply"))
        yield


@contextmanager
def without_code_generation(freezing=True):
    graphs = Graphs()

    def run_as_it_is(module, inputs, **keywords):
        def run(arguments):
            return module(*arguments)

        graphs.append(module)
        run._boxed_call = True
        return run

    torch.compiler.reset()
    with (
        mock.patch.object(inductor_internals, "compile_graph", run_as_it_is),
        mock.patch.object(joint_graph, "lazy_init"),  # its patterns for attention take seconds to build
        without_packing(),
        config.patch(freezing=freezing),
        torch._functorch.config.patch(enable_autograd_cache=False),
    ):
        yield graphs
