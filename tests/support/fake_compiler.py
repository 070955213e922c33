"""The fake GPU with a real, empty kernel cache, and a compiler that finishes when a test lets it."""

import threading
from dataclasses import replace

from algosel.algorithms import registry
from algosel.backends.cuda import background, compiler, launcher
from algosel.backends.cuda.program import Launch
from algosel.device import H100
from algosel.errors import BackendError
from algosel.model.choice import lookup
from tests.support import fake_dispatch

PATIENCE_S = 30  # only a test that has gone wrong waits so long


class Compiler:
    def __init__(self, monkeypatch, folder):
        """Wraps whatever `launcher.Executable` is now, so that loading compiles as the real one does."""
        self.built, self.broken, self.may_finish = [], set(), threading.Event()
        self.pool, executable = background.Compilers(2), launcher.Executable

        def load(program, *rest):
            for step in program.all_steps:
                if isinstance(step, Launch):
                    compiler.cubin(step.kernel, H100.arch)
            return executable(program, *rest)

        monkeypatch.setenv("ALGOSEL_CACHE", str(folder))
        monkeypatch.setattr(launcher, "Executable", load)
        monkeypatch.setattr(background, "COMPILERS", self.pool)
        monkeypatch.setattr(compiler, "build", self._build)
        monkeypatch.setattr(compiler, "source_digest", str)
        monkeypatch.setattr(compiler, "_nvrtc", lambda: (None, (13, 0)))

    def _build(self, kernel, arch):
        if threading.current_thread() is not threading.main_thread():
            assert self.may_finish.wait(PATIENCE_S)
        self.built.append(kernel.source)
        if kernel.source in self.broken:
            raise BackendError(f"NVRTC could not compile {kernel.source}")
        return b"binary", ""

    def finish(self):
        """Everything that has been ordered so far."""
        self.may_finish.set()
        self.pool.wait(list(self.pool._jobs.values()))
        self.may_finish.clear()

    def close(self):
        self.may_finish.set()
        self.pool.close()


def pose_as_gpu(monkeypatch):
    """Makes PyTorch's CPU tensors look like a GPU's. The real algorithms plan their calls, and nothing runs.

    Returns a list of the roles that the calls would have written.
    """
    from algosel.backends.arrays import torch_internals
    from algosel.backends.arrays.torch_library import TorchLibrary

    algorithms, shipped = registry.ALGORITHMS["cuda"], lookup.shipped
    fake_dispatch.Gpu(monkeypatch)
    monkeypatch.setitem(registry.ALGORITHMS, "cuda", algorithms)
    monkeypatch.setattr(lookup, "shipped", shipped)
    view, launches = TorchLibrary.view, []
    monkeypatch.setattr(TorchLibrary, "view", lambda *arguments: replace(view(*arguments), gpu=0))
    monkeypatch.setattr(TorchLibrary, "stream", lambda self, gpu: 0)
    monkeypatch.setattr(torch_internals, "empty_on_gpu", None)

    def executable(program, index, operands):
        return lambda *arguments: launches.append(operands[-1].role)

    monkeypatch.setattr(launcher, "Executable", executable)
    return launches
