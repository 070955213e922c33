"""Times programs on a GPU.

A round is one CUDA graph: a kernel that reads the GPU's clock, the calls, and that kernel again. Neither
the host nor the launch of the graph can get between the two readings, as they can between two events.
What two readings with nothing between them differ by is measured once and taken off.
"""

import statistics
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from algosel import reference
from algosel.backends.cuda import capture, driver, probes
from algosel.backends.cuda.driver import check
from algosel.backends.cuda.launcher import Executable
from algosel.backends.cuda.probes import AT, Arena
from algosel.backends.cuda.program import Program
from algosel.backends.timing import NOT_FINITE, Run, Trial, sample_positions
from algosel.problem import Problem

_GPU = 0
_POOL_BYTES = 4 << 30
_ROUND_US = 250.0  # what the best candidate's graph should last, if 16 calls last that long
_ROUNDS_US = 1200.0  # what the rounds of one candidate should last together
_MOST_ROUNDS = 3
_CALIBRATION_ROUNDS = 7
_NAN_BYTE = 0xFF  # in every precision


class GpuTimer:
    """The first GPU's `Timer`. It belongs to the thread that made it, and makes that GPU current there."""

    noise_us = 25.0
    long_call_us = 5000.0
    passes = 1
    tie_passes = 2

    def __init__(self) -> None:
        self._api = api = driver.api()
        self._device = driver.describe(_GPU)
        check(api.cuCtxSetCurrent(driver.primary_context(_GPU)), f"switching to GPU {_GPU}")
        flags = int(api.CUstream_flags.CU_STREAM_NON_BLOCKING)
        self._stream = check(api.cuStreamCreate(flags), "creating a stream")
        self._report = np.zeros(1, probes.REPORT)
        self._pool = self._pool_bytes = 0
        free_bytes, _ = check(api.cuMemGetInfo(), "reading the free memory")
        self._reserve(min(_POOL_BYTES, free_bytes // 4))
        self._clock = Executable(probes.clock(), _GPU)
        self._reading_us = self._calibrate()

    def close(self) -> None:
        self._api.cuMemFree(self._pool)
        self._api.cuStreamDestroy(self._stream)

    def stage(self, problem: Problem, workspace_bytes: int) -> NDArray[np.float64]:
        self._arena = arena = Arena.of(problem, workspace_bytes, self._device)
        self._reserve(arena.size_bytes)
        samples, self._samples = {}, 0
        for result in arena.bands:
            positions = sample_positions(result)
            samples[result] = own = slice(self._samples, self._samples + len(positions))
            self._report["offsets"][0, own] = positions @ np.array(result.strides, np.int64)
            if problem.rank == 2:
                self._report["positions"][0, own, : len(result.shape)] = positions
            self._samples = own.stop
        at, size_bytes = AT["offsets"], probes.REPORT.itemsize - AT["offsets"]
        sent = self._api.cuMemcpyHtoDAsync(
            self._pool + at, self._report.ctypes.data + at, size_bytes, self._stream
        )
        check(sent, "copying to the GPU")
        self._probe(Executable(probes.setup(arena, samples, self._device), _GPU))
        self._inspection = Executable(probes.inspection(arena, samples, self._device), _GPU)
        sums = self._read_report(AT["offsets"])["expected"][: self._samples]
        return reference.activate(np.array(sums), problem.activation)

    def load(self, plan: Program) -> Executable:
        return Executable(plan, _GPU, self._arena.problem.operands)

    def repetitions(self, call_us: float, best_us: float) -> tuple[int, int]:
        # Every candidate makes the same calls, so that each finds as much of its operands in the cache.
        calls = max(probes.FEWEST_CALLS, min(self._arena.copies, int(_ROUND_US / best_us)))
        return calls, max(1, min(_MOST_ROUNDS, int(_ROUNDS_US / (calls * call_us))))

    def prepare(self, loaded: Executable, calls: int, rounds: int) -> Run:
        arena, pool, stream = self._arena, self._pool, int(self._stream)

        def enqueue() -> None:
            for copy in reversed(range(calls)):  # the output that stays is the first copy's
                loaded([pool + offset for offset in arena.offsets(copy)], pool + arena.workspace, stream)

        def start() -> None:
            # The workspace too, or a candidate could pass on what the one before left there.
            self._set_bytes(arena.written, arena.workspace + loaded.workspace_bytes, _NAN_BYTE)
            self._replay(graph, rounds)
            self._probe(self._inspection)

        def finish() -> Trial:
            report = self._read_report(AT["expected"])
            self._api.cuGraphExecDestroy(graph)
            flaw = (
                "wrote outside its output" if report["overrun"] else NOT_FINITE * bool(report["not_finite"])
            )
            times_us = [self._net_us(span) / calls for span in self._spans_us(rounds)]
            return Trial(times_us, report["values"][: self._samples].copy(), flaw)

        graph = self._capture(enqueue)
        return Run(start, finish)

    def check_health(self) -> None:
        check(self._api.cuStreamSynchronize(self._stream), "running a kernel")

    def _reserve(self, size_bytes: int) -> None:
        if size_bytes > self._pool_bytes:
            if self._pool:
                check(self._api.cuMemFree(self._pool), "freeing memory")
            self._pool = self._pool_bytes = 0
            self._pool = int(check(self._api.cuMemAlloc(size_bytes), f"allocating {size_bytes:,} bytes"))
            self._pool_bytes = size_bytes

    def _probe(self, probe: Executable) -> None:
        probe((), self._pool, int(self._stream))

    def _set_bytes(self, start: int, stop: int, value: int) -> None:
        check(self._api.cuMemsetD8Async(self._pool + start, value, stop - start, self._stream), "filling")

    def _capture(self, enqueue: Callable[[], None]) -> Any:
        def timed() -> None:
            self._probe(self._clock)
            enqueue()
            self._probe(self._clock)

        with capture.graph_of(timed, self._stream) as graph:
            return check(self._api.cuGraphInstantiate(graph, 0), "instantiating a graph")

    def _replay(self, graph: Any, rounds: int) -> None:
        self._set_bytes(0, AT["values"], 0)
        for _ in range(rounds):
            check(self._api.cuGraphLaunch(graph, self._stream), "launching a graph")

    def _read_report(self, size_bytes: int) -> Any:
        self.check_health()
        check(self._api.cuMemcpyDtoH(self._report.ctypes.data, self._pool, size_bytes), "reading results")
        return self._report[0]

    def _spans_us(self, rounds: int) -> list[float]:
        clock_ns = self._report[0]["clock_ns"].tolist()
        return [(clock_ns[2 * index + 1] - clock_ns[2 * index]) / 1000 for index in range(rounds)]

    def _net_us(self, span_us: float) -> float:
        # Before Hopper the clock ticks about once a microsecond, so a short span may read as none.
        return max(span_us - self._reading_us, span_us / 2, 0.1)

    def _calibrate(self) -> float:
        graph = self._capture(lambda: None)
        self._replay(graph, _CALIBRATION_ROUNDS)
        self._read_report(AT["values"])
        self._api.cuGraphExecDestroy(graph)
        return statistics.median(self._spans_us(_CALIBRATION_ROUNDS))
