"""Times plans on the CPU."""

import math
import time
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from algosel import reference
from algosel.backends.cpu import Plan, storage
from algosel.backends.timing import NOT_FINITE, Run, Trial, sample_positions
from algosel.problem import Problem

METHOD = "wall clock of single calls; median of 2-8 in a row, least of up to 6 interleaved passes"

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
        self._normals = np.random.default_rng(0).standard_normal((2, _NORMALS), np.float32)

    def stage(self, problem: Problem, workspace_bytes: int) -> NDArray[np.float64]:
        self._precision = precision = problem.precision
        self._x = self._tensor(problem.input_shape, problem.layout, self._normals[0], 1.0)
        scale = problem.terms**-0.5
        self._w = self._tensor(problem.weight_shape, problem.weight_layout, self._normals[1], scale)
        bias = storage.to_storage(np.resize(self._normals[1, ::-1], problem.k) / 2, precision)
        self._bias = bias if problem.bias else None
        self._out = storage.empty(problem.output_shape, problem.layout, precision)

        # The whole batch in float64 would take longer than its measurements.
        images = np.unique([0, problem.n - 1])
        ends = replace(problem, n=len(images))
        x, w, bias = (storage.to_float32(each, precision) for each in (self._x[images], self._w, bias))
        expected = reference.convolve(ends, x, w, bias if problem.bias else None)
        n, k, p, q = sample_positions(ends.output_shape).T
        self._sampled = images[n], k, p, q
        return np.asarray(expected[n, k, p, q])

    def loads_slowly(self, plan: Plan) -> bool:
        return False

    def load(self, plan: Plan) -> Plan:
        return plan

    def repetitions(self, call_us: float, best_us: float) -> tuple[int, int]:
        return 1, max(_FEWEST_ROUNDS, min(_MOST_ROUNDS, int(_ROUNDS_US / call_us)))

    def prepare(self, loaded: Plan, calls: int, rounds: int) -> Run:
        times_us = []
        arrays = {"input": self._x, "weight": self._w, "output": self._out}
        arrays |= {} if self._bias is None else {"bias": self._bias}
        bits = self._out.view(f"u{self._out.itemsize}")

        def start() -> None:
            bits.fill(np.iinfo(bits.dtype).max)  # NaN in every precision
            for _ in range(rounds):
                began = time.perf_counter()
                for _ in range(calls):
                    loaded(arrays)
                times_us.append((time.perf_counter() - began) * 1e6 / calls)

        def finish() -> Trial:
            values = storage.to_float32(self._out[self._sampled], self._precision)
            exponent = _EXPONENTS[self._precision]
            is_finite = np.bitwise_and(bits, exponent, out=bits).max() < exponent
            return Trial(times_us, values, "" if is_finite else NOT_FINITE)

        return Run(start, finish)

    def check_health(self) -> None:
        """An exception harms no CPU."""

    def close(self) -> None:
        """The arrays go with the timer."""

    def _tensor(
        self, shape: tuple[int, ...], layout: str, normals: storage.Array, scale: float
    ) -> storage.Array:
        size = math.prod(shape)
        tensor = storage.empty(shape, layout, self._precision)
        tensor.ravel("K")[:] = np.resize(storage.to_storage(normals[:size] * scale, self._precision), size)
        return tensor
