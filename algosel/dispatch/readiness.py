"""Choosing without waiting for the compiler: among the candidates whose kernels are in the cache."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import product

from algosel import selection
from algosel.algorithms.contract import Candidate
from algosel.backends import BY_KIND
from algosel.backends.cuda import background, compiler, driver
from algosel.backends.cuda.program import Kernel, Program
from algosel.bounded import Bounded
from algosel.dispatch.request import Request
from algosel.errors import AlgoselError, BackendError
from algosel.problem import PRECISIONS, Problem

_lacked: Bounded[list[Kernel]] = Bounded(1024)  # by candidate and mode, when it was last passed over


class NotCompiledError(BackendError):
    """Under `compile="never"`, no candidate is ready."""

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)  # so that it can be pickled
        self.problem = problem

    def __str__(self) -> str:
        problem = self.problem
        layouts = f"--layout {problem.layout}"
        if problem.weight_layout != problem.layout:
            layouts += f" --vary weight_layout={problem.weight_layout}"
        return (
            f'no candidate for {problem} is compiled, and compile="never" forbids compiling one: run '
            f"`algosel warmup --all --workload FILE --precision {problem.precision} "
            f"{layouts} --direction {problem.direction}` on a workload with this layer"
        )


def missing(request: Request, plan: Program, prepared: bool) -> list[Kernel]:
    kernels, arch = BY_KIND["cuda"].kernels(plan, prepared=prepared), request.device.arch
    return [each for each in kernels if not compiler.is_cached(each, arch)]


class Search:
    """Iterates over the candidates that are ready, best first, with their plans.

    If it `orders`, the best one that it passes over is compiled in the background.
    """

    def __init__(self, request: Request, prepared: bool, orders: bool) -> None:
        self._request, self._prepared, self._orders = request, prepared, orders
        self.awaited: list[background.Job] = []
        # Only the messages: a job's error, raised again, would hold each caller's arrays in its traceback.
        self.failures: list[tuple[Candidate, str]] = []

    def __iter__(self) -> Iterator[tuple[Candidate, Program]]:
        request, device, problem = self._request, self._request.device, self._request.problem
        mode = problem.precision, problem.layout, problem.activation, problem.residual, problem.r * problem.s
        sources: tuple[str, ...] | None = None
        for candidate in request.ranking():
            # Planning them all would take several times as long as the choice. Each plan has a kernel whose
            # source is named after the family. And a stand-in that lacked a kernel for a like problem
            # most likely needs the same one here.
            if sources is not None and not any(each.startswith(candidate.family) for each in sources):
                continue
            lacked = _lacked.get((candidate.id, mode), ()) if self.awaited else ()
            if not all(compiler.is_cached(each, device.arch) for each in lacked):
                continue
            plan = candidate.plan(problem, device)
            if not (kernels := missing(request, plan, self._prepared)):
                yield candidate, plan
                continue
            _lacked.put((candidate.id, mode), kernels)
            if sources is None and (not self._orders or self._order(candidate, kernels)):
                sources = tuple(compiler.cached_sources())

    def _order(self, candidate: Candidate, kernels: list[Kernel]) -> bool:
        jobs = [background.COMPILERS.start(each, self._request.device.arch) for each in kernels]
        if failure := next((job.failure for job in jobs if job.failure), None):
            self.failures.append((candidate, str(failure)))
        else:
            self.awaited = jobs
        return not failure


def preload(gpu: int | None, model: str | None) -> None:
    """Does the slow part of a process's first choice. With no `gpu`, the driver stays as it is, for a fork.

    What fails here fails again in that choice, which has someone to tell.
    """
    with suppress(AlgoselError):
        driver.require("cuda.bindings.driver")
        compiler.preload()
        if gpu is None:
            return
        for precision, side in product(PRECISIONS, (1, 3)):  # each has a table of tiles to work out
            usual = Problem(n=1, c=64, h=56, w=56, k=64, r=side, s=side, precision=precision)
            selection.choose(usual, driver.describe(gpu), model=model)
