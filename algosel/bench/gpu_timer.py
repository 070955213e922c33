"""GPU time for each call, from replays of a CUDA graph of several calls."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from statistics import median
from typing import Any

import torch

from algosel.backends.arrays import torch_internals
from algosel.backends.cuda import driver
from algosel.bench.timer import ALGOSEL, AUTOTUNED, PEER, PREPARED, ROUNDS, Call, T
from algosel.errors import BackendError

_REPLAYS_US = 1000.0  # a short graph is replayed until it has run about this long
_MOST_REPLAYS = 32


class Graphs:
    """Captures and times graphs. `stream` must be the current one, and is not the default stream."""

    def __init__(self, stream: Any) -> None:
        self._cuda: Any = torch.cuda
        self.stream = stream
        self.renew_pool()

    def capture(self, calls: Sequence[Call]) -> Any:
        """Not `torch.cuda.graph`, which empties the allocator's cache each time."""
        graph = self._cuda.CUDAGraph()
        graph.capture_begin(pool=self._pool, capture_error_mode="relaxed")
        try:
            for call in calls:
                call()
        finally:
            graph.capture_end()
        return graph

    def replay_us(self, graphs: Mapping[str, Any]) -> dict[str, float]:
        # A first replay also uploads the graph, so it serves only to choose the number of replays.
        first_us = self._round_us(graphs, dict.fromkeys(graphs, 1), rounds=1)
        replays = {
            name: min(_MOST_REPLAYS, math.ceil(_REPLAYS_US / max(1.0, time_us)))
            for name, time_us in first_us.items()
        }
        return self._round_us(graphs, replays, ROUNDS)

    def renew_pool(self) -> None:
        """All graphs share one memory pool, which PyTorch retires unless one of them stays alive."""
        self._pool = self._cuda.graph_pool_handle()
        self._keeper = self.capture([partial(torch.ones, 1, device=self.stream.device)])

    def _round_us(
        self, graphs: Mapping[str, Any], replays: Mapping[str, int], rounds: int
    ) -> dict[str, float]:
        """The median time of a replay. All is queued before anything is read, to keep the GPU busy."""
        spans: dict[str, list[tuple[Any, Any]]] = {name: [] for name in graphs}
        for _ in range(rounds):
            for name, graph in graphs.items():
                start, end = self._cuda.Event(enable_timing=True), self._cuda.Event(enable_timing=True)
                if replays[name] > 1:
                    graph.replay()  # runs while the host queues the rest, and hides the launch's latency
                start.record(self.stream)
                for _ in range(replays[name]):
                    graph.replay()
                end.record(self.stream)
                spans[name].append((start, end))
        self.stream.synchronize()
        return {
            name: median(start.elapsed_time(end) for start, end in spans[name]) * 1e3 / replays[name]
            for name in graphs
        }


class GpuTimer:
    """It sets PyTorch's global switches and its current stream, so it belongs in a process of its own."""

    peer = "cuDNN"
    peer_variants: tuple[str, ...] = (PEER, AUTOTUNED)
    sample_us = 2000.0

    def __init__(self) -> None:
        self._cuda: Any = torch.cuda
        self._cudnn: Any = torch.backends.cudnn
        if not self._cuda.is_available():
            raise BackendError(
                f"PyTorch {torch.__version__} cannot use the GPU: install a CUDA build of it that suits "
                "the driver, or pass --device cpu"
            )
        self.versions = (
            f"PyTorch {torch.__version__}, cuDNN {_dotted(self._cudnn.version())}, "
            f"driver for CUDA {driver.driver_version()}"
        )
        # Otherwise autotuning frees the allocator's cache after each shape. `_trim` does so when needed.
        torch_internals.empty_cache_after_autotuning(False)
        self._memory_bytes = self._cuda.mem_get_info()[1]
        # One stream for all: the allocator reuses a block only on the stream that it was made for.
        self._stream = self._cuda.Stream()
        self._cuda.set_stream(self._stream)
        # PyTorch keeps cuDNN's plans by thread, whatever `cudnn.benchmark` says.
        self._threads = {
            variant: ThreadPoolExecutor(1, initializer=self._cuda.set_stream, initargs=(self._stream,))
            for variant in (ALGOSEL, PREPARED, PEER, AUTOTUNED)
        }
        self._graphs = Graphs(self._stream)

    def run(self, variant: str, precision: str, work: Callable[[], T]) -> T:
        def switched() -> T:
            self._cudnn.benchmark = variant == AUTOTUNED
            self._cudnn.allow_tf32 = precision == "tf32"
            return work()

        return self._threads[variant].submit(switched).result()

    def first_call(self, variant: str, precision: str, call: Call) -> tuple[torch.Tensor, float]:
        """The time runs from the call's return, so that it leaves out planning, tuning and compiling."""

        def work() -> tuple[torch.Tensor, float]:
            self._stream.synchronize()
            result = call()
            start = time.perf_counter()
            self._stream.synchronize()
            return result, (time.perf_counter() - start) * 1e6

        return self.run(variant, precision, work)

    def times_us(self, precision: str, calls: Mapping[str, Sequence[Call]]) -> dict[str, float]:
        self._trim()
        graphs = {
            name: self.run(name, precision, partial(self._graphs.capture, each))
            for name, each in calls.items()
        }
        replay_us = self._graphs.replay_us(graphs)
        return {name: replay_us[name] / len(calls[name]) for name in graphs}

    def recover(self) -> None:
        self._cuda.synchronize()
        self._graphs.renew_pool()  # after a failed capture the old pool counts as still recording

    def _trim(self) -> None:
        """The allocator cannot give cached memory back during a capture, so it must leave room before."""
        if self._cuda.memory_reserved() > self._memory_bytes // 2:
            self._graphs.renew_pool()
            self._cuda.empty_cache()


def _dotted(version: int | None) -> str:
    if version is None:
        return "absent"
    major, rest = divmod(version, 10_000 if version >= 90_000 else 1000)
    return f"{major}.{rest // 100}.{rest % 100}"
