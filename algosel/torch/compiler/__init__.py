"""`torch.compile(model, backend="algosel")`: Inductor, and a pass for convolutions. See docs/compile.md.

The pass runs on each forward and backward graph after freezing, but before Inductor looks in its cache. That
cache knows a frozen weight by its shape alone, so filters that were folded any later would be stored in it,
and come back for another model of the same shapes.
"""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.fx import Graph, GraphModule

from algosel import backends
from algosel.algorithms import revisions
from algosel.backends.arrays import inductor_internals as inductor
from algosel.backends.arrays.torch_library import LIBRARY
from algosel.backends.cuda import driver
from algosel.dispatch.settings import ACTIVE
from algosel.errors import AlgoselError
from algosel.model.choice import lookup, store
from algosel.torch.compiler import rewrite

_JOINT, _BEFORE_PATTERNS = "joint_custom_post_pass", "post_grad_custom_pre_pass"


class _Backend:
    __name__ = "algosel"

    def __call__(
        self,
        module: GraphModule,
        inputs: Sequence[Any],
        *,
        mode: str | None = None,
        options: dict[str, Any] | None = None,
    ) -> Any:
        settings = inductor.settings_of(mode, options)
        with inductor.config.patch(settings):
            freezes = inductor.config.freezing and not torch.is_grad_enabled()
            settings[_JOINT] = _JointPass(_users_passes(_JOINT), freezes, _digest(inputs))
        return inductor.compile_fx(module, inputs, inner_compile=_compile_graph, config_patches=settings)

    def reset(self) -> None:
        """For `torch.compiler.reset`."""
        inductor.forget_cuda_graphs()


backend = _Backend()


class _JointPass(inductor.CustomGraphPass):
    """Runs before freezing. Its identity also keys the cache of whole compilations, which skips `rewrite`."""

    def __init__(self, users: Sequence[Callable[[Graph], None]], freezes: bool, digest: str) -> None:
        self._users, self._freezes, self._digest = users, freezes, digest

    def __call__(self, graph: Graph) -> None:
        for each in self._users:
            each(graph)
        if self._freezes:
            rewrite.hold(graph)

    def uuid(self) -> Any:
        theirs = [each.uuid() if isinstance(each, inductor.CustomGraphPass) else None for each in self._users]
        return (self._digest, *theirs) if all(theirs) else None


def _compile_graph(module: GraphModule, inputs: Sequence[Any], **keywords: Any) -> Any:
    """A user's pass that precedes Inductor's patterns precedes algosel's too."""
    is_inference, modules = keywords.get("is_inference", False), rewrite.graph_modules(module)
    rewrite.release(module)
    for each in _users_passes(_BEFORE_PATTERNS):
        inductor.propagate(module, inputs)
        for part in reversed(modules):
            inductor.run_pass(each, part.graph, is_inference)
            part.recompile()
    rewrite.rewrite(module, inputs, is_inference)
    with inductor.config.patch({_BEFORE_PATTERNS: None}):
        return inductor.compile_graph(module, inputs, **keywords)


def _users_passes(slot: str) -> Sequence[Any]:
    found = getattr(inductor.config, slot)
    return found if isinstance(found, list | tuple) else [found] * (found is not None)


def _digest(inputs: Sequence[Any]) -> str:
    """Of all that the pass depends on, besides the graph and Inductor's settings."""
    digest = hashlib.sha256(repr((ACTIVE.get(), LIBRARY.allows_tf32())).encode())
    for path in sorted(Path(__file__).parent.glob("*.py")):
        digest.update(path.read_bytes())
    gpus = {each.get_device() for each in inputs if isinstance(each, torch.Tensor) and each.is_cuda}
    for gpu in sorted(gpus) if gpus else (None,):
        try:
            for part in _model_in_use(gpu):
                digest.update(part)
        except AlgoselError as error:  # the convolutions then stay with PyTorch
            digest.update(str(error).encode())
    return digest.hexdigest()


def _model_in_use(gpu: int | None) -> Iterator[bytes]:
    device = backends.BY_KIND["cpu"].describe() if gpu is None else driver.describe(gpu)
    in_use = lookup.locate(device, ACTIVE.get().model)
    yield repr((device, in_use.winners, revisions.fingerprints(device.kind))).encode()
    if in_use.model and in_use.model.folder:
        yield from ((in_use.model.folder / name).read_bytes() for name in (store.MANIFEST, store.FOREST))
