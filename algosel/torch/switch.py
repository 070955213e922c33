"""The process's one switch: which router, if any, gets PyTorch's convolutions."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from algosel.dispatch.settings import compile_mode
from algosel.torch.kinds import Policy
from algosel.torch.override import Override
from algosel.torch.router import Router
from algosel.torch.shortcut import Shortcut

DEVICES = ("cuda", "cpu")

_lock = threading.Lock()
_forward = Override("aten::convolution")
_backward = Override("aten::convolution_backward")
_shortcuts = Shortcut(1), Shortcut(2)
_router: Router | None = None

STOCK = _forward.stock, _backward.stock  # PyTorch's kernels, as a Router takes them


def turn_on(policy: Policy) -> tuple[Router, Policy | None]:
    """Returns the router, and what was in force before, or None if the switch was off."""
    with _lock:
        if (router := _router) is not None:
            previous = router.policy
            _follow(router, policy)
            return router, previous
        router = Router(*STOCK, policy)
        _install(router)
        return router, None


def turn_off() -> None:
    with _lock:
        _install(None)


def go_back(router: Router, previous: Policy | None) -> None:
    """Undoes the `turn_on` that returned these."""
    with _lock:
        if previous is None:
            _install(None)
        elif _router is router:
            _follow(router, previous)


def current_policy() -> Policy:
    """With the switch off, that of a plain `enable()`."""
    router = _router
    return Policy(frozenset(DEVICES), False, compile_mode(None)) if router is None else router.policy


@contextmanager
def replaced_by(router: Router | None, shortcuts: bool = True) -> Iterator[None]:
    """None is stock PyTorch. The router that was there comes back, having counted nothing meanwhile."""
    previous = _router
    try:
        with _lock:
            _install(router, shortcuts)
        yield
    finally:
        with _lock:
            _install(previous)


def _install(router: Router | None, shortcuts: bool = True) -> None:
    global _router
    for shortcut in _shortcuts:
        shortcut.remove()
    _backward.remove()
    _forward.remove()
    _router = None
    if router is not None:
        _forward.install(router.convolution)
        _backward.install(router.convolution_backward)
        for shortcut in _shortcuts if shortcuts else ():
            shortcut.install(router)
        _router = router


def _follow(router: Router, policy: Policy) -> None:
    if policy != router.policy:
        router.policy = policy
        for shortcut in _shortcuts:
            shortcut.known.clear()
