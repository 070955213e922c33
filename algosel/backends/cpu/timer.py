"""Times plans on the CPU."""

import time
from dataclasses import replace
from functools import reduce

import numpy as np
from numpy.typing import NDArray

from algosel import reference
from algosel.backends.cpu import Plan, storage
from algosel.backends.timing import NOT_FINITE, Run, Trial, sample_positions, spreads
from algosel.problem import ROLES, Operand, Problem

_NORMALS = 250_007  # drawn once and repeated; a prime, so that no axis of a tensor falls in step
_PARTS = 8
_ROUNDS_US = 2000.0
_FEWEST_ROUNDS, _MOST_ROUNDS = 2, 8
_EXPONENTS = {"fp32": 0x7F800000, "tf32": 0x7F800000, "fp16": 0x7C00, "bf16": 0x7F80}


class CpuTimer:
    """The `Timer` of the host."""

    noise_us = 300.0
    long_call_us = 100_000.0
    passes = 6
    tie_passes = 0

    def __init__(self) -> None:
        self._normals = np.random.default_rng(0).standard_normal((len(ROLES), _NORMALS), np.float32)

    def stage(self, problem: Problem, workspace_bytes: int) -> NDArray[np.float64]:
        self._precision = precision = problem.precision
        self._arrays = {
            each.role: storage.empty(each.shape, each.layout, precision) for each in problem.operands
        }
        for operand, spread in spreads(problem).items():
            self._fill(operand, spread)

        if problem.direction == "weight_grad":  # in parts, which keeps the float64 copies small
            images, part = np.arange(problem.n), problem
            parts = (
                self._reference(problem, each) for each in np.array_split(images, min(problem.n, _PARTS))
            )
            results = reduce(lambda sums, more: tuple(map(np.add, sums, more)), parts)
        else:  # the whole batch in float64 would take longer than its measurements
            images = np.unique([0, problem.n - 1])
            part, results = replace(problem, n=len(images)), self._reference(problem, images)
        self._sampled, expected = {}, []
        for operand, result in zip((each for each in part.operands if each.written), results, strict=True):
            first, *within = sample_positions(operand).T
            self._sampled[operand.role] = first if part.n == problem.n else images[first], *within
            expected.append(result[first, *within])
        return np.concatenate(expected)

    def load(self, plan: Plan) -> Plan:
        return plan

    def repetitions(self, call_us: float, best_us: float) -> tuple[int, int]:
        return 1, max(_FEWEST_ROUNDS, min(_MOST_ROUNDS, int(_ROUNDS_US / call_us)))

    def prepare(self, loaded: Plan, calls: int, rounds: int) -> Run:
        times_us, arrays = [], self._arrays
        written = [arrays[role].view(f"u{arrays[role].itemsize}") for role in self._sampled]

        def start() -> None:
            for bits in written:
                bits.fill(np.iinfo(bits.dtype).max)  # NaN in every precision
            for _ in range(rounds):
                began = time.perf_counter()
                for _ in range(calls):
                    loaded(arrays)
                times_us.append((time.perf_counter() - began) * 1e6 / calls)

        def finish() -> Trial:
            stored = np.concatenate([arrays[role][at] for role, at in self._sampled.items()])
            values = storage.to_float32(stored, self._precision)
            exponent = _EXPONENTS[self._precision]
            is_finite = all(np.bitwise_and(bits, exponent, out=bits).max() < exponent for bits in written)
            return Trial(times_us, values, "" if is_finite else NOT_FINITE)

        return Run(start, finish)

    def check_health(self) -> None:
        """An exception harms no CPU."""

    def close(self) -> None:
        """The arrays go with the timer."""

    def _reference(self, problem: Problem, images: NDArray[np.intp]) -> tuple[reference.Values, ...]:
        part = replace(problem, n=len(images))
        arrays = ((self._arrays[each.role], each.shape) for each in part.operands if not each.written)
        values = (array if array.shape == shape else array[images] for array, shape in arrays)
        return reference.compute(part, *(storage.to_float32(each, problem.precision) for each in values))

    def _fill(self, operand: Operand, spread: float) -> None:
        flat = self._arrays[operand.role].ravel("K")
        normals = self._normals[ROLES.index(operand.role), : flat.size]
        flat[:] = np.resize(storage.to_storage(normals * spread, operand.precision), flat.size)
