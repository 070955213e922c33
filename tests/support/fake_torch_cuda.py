"""A stand-in for `torch.cuda` with simulated host and GPU clocks, and PyTorch's rules for graph pools."""

import itertools
import threading
import weakref
from types import SimpleNamespace

HOST_CALL_US = 8.0
IDLE_LAUNCH_US = 6.0  # from a launch to its start on an idle GPU
GRAPH_GAP_US = 1.0  # between two graphs that are already queued
UPLOAD_US = 50.0


class FakeCuda:
    def __init__(self):
        self.host_us = self.gpu_us = 0.0
        self.reserved_bytes = 0
        self.emptied = 0
        self.lost = False
        self.captured = []  # for each graph, the labels of its kernels
        self._thread = threading.local()
        self._handles = itertools.count()
        self._pools = {}
        self._capturing = None

    def launch(self, label, time_us):
        """One kernel on the calling thread's stream."""
        assert getattr(self._thread, "stream", None), "work went to the default stream"
        if self._capturing:
            self._capturing.kernels.append((label, time_us))
        else:
            self._enqueue(time_us)

    def perf_counter(self):
        return self.host_us / 1e6

    def _enqueue(self, time_us):
        self.host_us += HOST_CALL_US
        self.gpu_us = max(self.gpu_us + GRAPH_GAP_US, self.host_us + IDLE_LAUNCH_US) + time_us

    def is_available(self):
        return True

    def mem_get_info(self):
        return 0, 80 << 30

    def memory_reserved(self):
        return self.reserved_bytes

    def empty_cache(self):
        self.emptied += 1
        self.reserved_bytes = 0

    def synchronize(self):
        assert not self._capturing, "synchronised during a capture"
        if self.lost:
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
        self.host_us = max(self.host_us, self.gpu_us)

    def Stream(self):
        return SimpleNamespace(synchronize=self.synchronize, device="cpu")

    def set_stream(self, stream):
        self._thread.stream = stream

    def graph_pool_handle(self):
        return 0, next(self._handles)

    def Event(self, enable_timing):
        assert enable_timing
        return _Event(self)

    def CUDAGraph(self):
        return _Graph(self)


class _Event:
    def __init__(self, cuda):
        self._cuda = cuda

    def record(self, stream):
        assert stream is self._cuda._thread.stream
        self._cuda.host_us += HOST_CALL_US
        self.at_us = self._cuda.gpu_us = max(self._cuda.gpu_us, self._cuda.host_us)

    def elapsed_time(self, end):
        assert end.at_us <= self._cuda.host_us, "the event has not happened yet"
        return (end.at_us - self.at_us) / 1e3


class _Graph:
    def __init__(self, cuda):
        self._cuda, self.kernels, self._upload_us = cuda, [], UPLOAD_US

    def capture_begin(self, pool, capture_error_mode):
        assert self._cuda._thread.stream and not self._cuda._capturing
        assert self._cuda._pools.get(pool, True), "all the pool's graphs are gone, so it is retired"
        self._cuda._pools.setdefault(pool, weakref.WeakSet()).add(self)
        self._cuda._capturing = self

    def capture_end(self):
        self._cuda._capturing = None
        self._cuda.captured.append([label for label, _ in self.kernels])

    def replay(self):
        self._cuda.host_us += self._upload_us
        self._upload_us = 0.0
        self._cuda._enqueue(sum(time_us for _, time_us in self.kernels))
