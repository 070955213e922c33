"""Checks and times one problem after another, beside the peer."""

import math
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import algosel
from algosel import backends
from algosel.backends.cuda import compiler
from algosel.backends.cuda.program import Kernel
from algosel.bench import calls, operands
from algosel.bench.cpu_timer import CpuTimer
from algosel.bench.gpu_timer import GpuTimer
from algosel.bench.results import Outcome, Setup
from algosel.bench.timer import ALGOSEL, PREPARED, Call, Timer
from algosel.device import Device
from algosel.dispatch.warmup import kernels_of
from algosel.errors import RefusedError
from algosel.problem import Problem
from algosel.sweep.worker import described, one_line

# A peer's variant whose first call was this slow, and this many times slower than its other variant's,
# cannot be the better one, and that call stands as its time.
_HOPELESS_US = 1000.0
_HOPELESS_FACTOR = 4

_Binder = Callable[[str, operands.Tensors], Call]  # from a variant and the operands


class Comparison:
    def __init__(self, device: Device, algorithm: tuple[str, ...] | None, prepared: bool) -> None:
        self._device, self._algorithm, self._prepared = device, algorithm, prepared
        self._timer: Timer = CpuTimer(device.processors) if backends.of(device).is_host else GpuTimer()
        self._operands = operands.Operands(device.kind)
        self.setup = Setup(
            device_name=device.name,
            peer=self._timer.peer,
            versions=f"algosel {algosel.__version__}, {self._timer.versions}",
            algorithm=" ".join(algorithm or ()),
        )

    def warm_up(self, problems: Iterable[Problem]) -> dict[Problem, str]:
        """Loads the peer's libraries and compiles, in parallel, what is chosen. Returns the choices."""
        chosen = {}
        kernels: set[Kernel] = set()
        for problem in problems:
            # Whatever fails here fails again when the problem's turn comes, and is recorded then.
            with suppress(Exception):
                decision = self._explain(problem, self._operands.copies(problem, most=1)[0])
                chosen[problem] = decision.chosen
                kernels |= kernels_of(decision.best, decision.problem, self._device, prepared=self._prepared)
        list(compiler.compile_all(kernels, self._device.arch))
        small = Problem(n=1, c=8, h=8, w=8, k=8, r=3, s=3)
        for variant in self._timer.peer_variants:
            call = calls.Peer(small, transposed=False).bind(self._operands.copies(small, most=1)[0])
            self._timer.first_call(variant, small.precision, call)
        return chosen

    def measure(self, problem: Problem, transposed: bool = False) -> Outcome:
        """A failure is an outcome too. Call `recover` after any outcome with a note."""
        outcome = Outcome(status="failed")
        try:
            copies = self._operands.copies(problem)
            decision = self._explain(problem, copies[0])
            outcome = replace(outcome, chosen=decision.chosen, source=decision.source)
            bind = partial(self._bind, problem, calls.Peer(problem, transposed))
            outcome, first_us = self._check(problem, bind, copies[0], outcome)
            times_us: dict[str, Any] = self._times_us(problem, bind, copies, first_us)
            return replace(outcome, **times_us)
        except RefusedError as error:
            return Outcome(status="refused", note=one_line(str(error)))
        except Exception as error:
            if outcome.status == "wrong":
                return outcome
            return replace(outcome, status="failed", note=described(error))

    def recover(self) -> bool:
        """Whether the device still works."""
        try:
            self._timer.recover()
        except RuntimeError:
            return False
        return True

    def _check(
        self, problem: Problem, bind: _Binder, tensors: operands.Tensors, outcome: Outcome
    ) -> tuple[Outcome, dict[str, float]]:
        """Calls each variant once. Returns the verdict on algosel's results, and those calls' times."""
        results, first_us, note = {}, {}, ""
        own_variants = (
            (ALGOSEL, PREPARED) if self._prepared and problem.direction == "forward" else (ALGOSEL,)
        )
        for variant in (*own_variants, *self._timer.peer_variants):
            operands.spoil_free_memory(problem, tensors[0])
            try:
                call = bind(variant, tensors)
                results[variant], first_us[variant] = self._timer.first_call(variant, problem.precision, call)
            except Exception as error:
                if variant != PREPARED:
                    raise
                note = f"with prepared weights: {described(error)}"
        # Some of cuDNN's algorithms are loose, so agreeing with either of its choices is enough.
        expected = [results.pop(variant) for variant in self._timer.peer_variants]
        bound, largest = operands.tolerance(problem), 0.0
        for variant, result in results.items():
            for each in expected:
                if (errors := operands.differences(result, each)).within(bound):
                    break
            else:
                which = "the prepared result" if variant == PREPARED else "the result"
                note = (
                    f"{which} is off by {errors.l2:.1e} (L2) and {errors.peak:.1e} (peak), over {bound:.0e}"
                )
                return replace(outcome, status="wrong", difference=errors.l2, note=note), first_us
            largest = max(largest, errors.l2)
        return replace(outcome, status="ok", difference=float(f"{largest:.2e}"), note=note), first_us

    def _times_us(
        self, problem: Problem, bind: _Binder, copies: list[operands.Tensors], first_us: dict[str, float]
    ) -> dict[str, float]:
        peers_us = {variant: first_us[variant] for variant in self._timer.peer_variants}
        best_peer_us = min(peers_us.values())
        limit_us = max(_HOPELESS_US, _HOPELESS_FACTOR * best_peer_us)
        times_us = {variant: time_us for variant, time_us in peers_us.items() if time_us > limit_us}
        # All variants rotate over the same buffers, so the caches serve them alike.
        count = max(2, math.ceil(self._timer.sample_us / max(1.0, best_peer_us, first_us[ALGOSEL])))
        bound = {
            variant: [bind(variant, tensors) for tensors in copies[:count]]
            for variant in first_us
            if variant not in times_us
        }
        for call in bound.get(PREPARED, ()):
            self._timer.run(PREPARED, problem.precision, call)  # a first call transforms the weights
        times_us |= self._timer.times_us(problem.precision, bound)
        return {variant: round(time_us, 3) for variant, time_us in times_us.items()}

    def _bind(self, problem: Problem, peer: calls.Peer, variant: str, tensors: operands.Tensors) -> Call:
        if variant == ALGOSEL:
            return calls.own(problem, tensors, **self._arguments(problem))
        if variant == PREPARED:
            prepare = partial(algosel.prepare, *tensors[1:], **self._arguments(problem))
            return partial(self._timer.run(variant, problem.precision, prepare), tensors[0])
        return peer.bind(tensors)

    def _arguments(self, problem: Problem) -> dict[str, Any]:
        return calls.geometry(problem) | {"precision": problem.precision, "algorithm": self._algorithm}

    def _explain(self, problem: Problem, tensors: operands.Tensors) -> algosel.Decision:
        """Asks about a forward call's tensors: where a dimension is 1, their strides fit two layouts."""
        if problem.direction == "forward":
            return algosel.explain(*tensors, **self._arguments(problem))
        return algosel.explain(problem, algorithm=self._algorithm, device=tensors[0].device.type)
