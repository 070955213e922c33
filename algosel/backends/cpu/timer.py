"""Times plans on the CPU."""

import time
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from algosel import reference
from algosel.backends.cpu import Plan, storage
from algosel.backends.timing import NOT_FINITE, Run, Trial, sample_positions, spreads
from algosel.problem import ROLES, Operand, Problem

_NORMALS = 250_007  # drawn once and repeated; a prime, so that no axis of a tensor falls in step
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
        reference.check_supported(problem)
        self._precision = precision = problem.precision
        self._arrays = {
            each.role: storage.empty(each.shape, each.layout, precision) for each in problem.operands
        }
        self._result = self._arrays[problem.operands[-1].role]
        for operand, spread in spreads(problem).items():
            self._fill(operand, spread)

        # The whole batch in float64 would take longer than its measurements.
        images = np.unique([0, problem.n - 1])
        ends = replace(problem, n=len(images))
        *read, result = ends.operands
        arrays = ((self._arrays[each.role], each.shape) for each in read)
        values = (array if array.shape == shape else array[images] for array, shape in arrays)
        expected = reference.convolve(ends, *(storage.to_float32(each, precision) for each in values))
        image, *within = sample_positions(result.shape).T
        self._sampled = images[image], *within
        return np.asarray(expected[image, *within])

    def load(self, plan: Plan) -> Plan:
        return plan

    def repetitions(self, call_us: float, best_us: float) -> tuple[int, int]:
        return 1, max(_FEWEST_ROUNDS, min(_MOST_ROUNDS, int(_ROUNDS_US / call_us)))

    def prepare(self, loaded: Plan, calls: int, rounds: int) -> Run:
        times_us, arrays = [], self._arrays
        bits = self._result.view(f"u{self._result.itemsize}")

        def start() -> None:
            bits.fill(np.iinfo(bits.dtype).max)  # NaN in every precision
            for _ in range(rounds):
                began = time.perf_counter()
                for _ in range(calls):
                    loaded(arrays)
                times_us.append((time.perf_counter() - began) * 1e6 / calls)

        def finish() -> Trial:
            values = storage.to_float32(self._result[self._sampled], self._precision)
            exponent = _EXPONENTS[self._precision]
            is_finite = np.bitwise_and(bits, exponent, out=bits).max() < exponent
            return Trial(times_us, values, "" if is_finite else NOT_FINITE)

        return Run(start, finish)

    def check_health(self) -> None:
        """An exception harms no CPU."""

    def close(self) -> None:
        """The arrays go with the timer."""

    def _fill(self, operand: Operand, spread: float) -> None:
        flat = self._arrays[operand.role].ravel("K")
        normals = self._normals[ROLES.index(operand.role), : flat.size]
        flat[:] = np.resize(storage.to_storage(normals * spread, operand.precision), flat.size)
