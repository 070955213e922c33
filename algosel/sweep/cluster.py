"""A Ray cluster as a sweep's `Site`: a worker for each GPU, or for each node's CPU."""

import logging
import os
import socket
import sys
import time
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress
from importlib import import_module
from typing import Any
from urllib.parse import urlsplit

from algosel import backends
from algosel.algorithms import registry
from algosel.algorithms.contract import Algorithm
from algosel.backends.cuda import compiler
from algosel.backends.cuda.program import Kernel
from algosel.errors import ArgumentError, BackendError, warn
from algosel.measurements import Manifest
from algosel.sweep.jobs import Entry
from algosel.sweep.meter import Request, start_worker
from algosel.sweep.sites import Outcome, Worker, manifest_of
from algosel.sweep.worker import Crash

_CONNECT_S = 5.0
_FIRST_WORKER_S, _OTHER_WORKERS_S = 60.0, 10.0
_POLL_S = 0.05
# Ray's own patience with an address that is not a cluster's is many minutes.
_SETTINGS = {"RAY_NUM_REDIS_GET_RETRIES": "1", "RAY_py_gcs_connect_timeout_s": "5"}
_RESOURCES = {"cuda": "GPU", "cpu": "CPU"}  # Ray's names
_LOOPBACK = ("localhost", "127.0.0.1", "::1")


@contextmanager
def connect(address: str, kind: str | None) -> Iterator["Cluster"]:
    """`kind` is "cpu" or "cuda"; None is the GPUs, if the cluster has any."""
    host = _reach(address) if address != "auto" else None
    for name, value in _SETTINGS.items():
        os.environ.setdefault(name, value)
    if host in _LOOPBACK:  # or Ray replaces it by the interface that leads to a public name server
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    try:
        ray = import_module("ray")
    except ImportError as error:
        raise BackendError(f"--ray needs Ray ({error}): install algosel's `ray` extra") from error
    with ExitStack() as stack:
        stack.enter_context(redirect_stdout(sys.stderr))  # where Ray prints the cluster's events
        stack.callback(ray.shutdown)
        try:
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
        except Exception as error:
            raise BackendError(f"could not join a Ray cluster at {address}: {_cause(error)}") from error
        yield Cluster(ray, kind)


def _reach(address: str) -> str:
    host = port = None
    with suppress(ValueError):
        parts = urlsplit(f"//{address}")
        host, port = parts.hostname, parts.port if parts.netloc == address else None
    if not host or not port:
        raise ArgumentError(f"--ray takes the head node's HOST:PORT, or `auto`; got {address!r}")
    try:
        socket.create_connection((host, port), _CONNECT_S).close()
    except (OSError, UnicodeError) as error:
        raise BackendError(f"no Ray cluster answers at {address}: {error}") from error
    return host


def _cause(error: Exception) -> str:
    """Without the remote traceback."""
    text = str(getattr(error, "cause", None) or error).strip()
    return " ".join((text.rpartition("\n")[2] if "Traceback" in text else text).split())


class Cluster:
    """Measures on the device that most of its workers have. The others are left out, with a warning."""

    compiles_ahead = False

    def __init__(self, ray: Any, kind: str | None) -> None:
        nodes = [node for node in ray.nodes() if node["Alive"]]
        self.kind = kind or ("cuda" if any(node["Resources"].get("GPU") for node in nodes) else "cpu")
        self.ray, self.algorithms, resource = ray, registry.ALGORITHMS[self.kind], _RESOURCES[self.kind]
        self.model: tuple[str, int] | None = None
        self._actors: list[_Actor] = []
        for node in nodes:
            count = int(node["Resources"].get(resource, 0))
            if resource == "GPU":
                self._actors += [_Actor(self, node, num_gpus=1, num_cpus=0) for _ in range(count)]
            elif count:  # all cores, so that Ray puts no other work beside the timings
                self._actors.append(_Actor(self, node, num_cpus=count))
        if not self._actors:
            raise BackendError(f"the Ray cluster has no {resource} to offer")
        manifests = self._await_workers()
        ((self.model, _),) = Counter(map(_model, manifests)).most_common(1)
        self.manifest = next(each for each in manifests if _model(each) == self.model)
        for actor in self._actors:
            actor.check_model()

    def workers(self) -> list[Worker]:
        return [actor for actor in self._actors if not actor.is_retired]

    def report_loss(self, message: str) -> None:
        if not self.workers():
            raise BackendError(f"no worker of the Ray cluster is left: {message}")
        warn(f"going on without a worker: {message}")

    def _await_workers(self) -> list[Manifest]:
        """Those that come later still join."""
        deadline = time.monotonic() + _FIRST_WORKER_S
        while time.monotonic() < deadline and not all(each.is_ready for each in self.workers()):
            for worker in self.workers():
                worker.poll(_POLL_S)
                if worker.is_ready:
                    deadline = min(deadline, time.monotonic() + _OTHER_WORKERS_S)
        if manifests := [actor.manifest for actor in self._actors if actor.is_ready and actor.manifest]:
            return manifests
        raise BackendError(f"the Ray cluster started no worker in {_FIRST_WORKER_S:.0f} s; is it busy?")


def _model(manifest: Manifest) -> tuple[str, int]:
    return manifest.device.name, manifest.device.processors


class _Actor:
    """A `Worker` on one node. It is replaced if it dies, and retired if it cannot be."""

    def __init__(self, cluster: Cluster, node: dict[str, Any], **resources: int) -> None:
        self.is_retired = False
        self.manifest: Manifest | None = None
        self._cluster, self._ray, self._host = cluster, cluster.ray, node["NodeManagerAddress"]
        strategies = import_module("ray.util.scheduling_strategies")
        placement = strategies.NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
        self._type = self._ray.remote(scheduling_strategy=placement, **resources)(Node)
        self._pending: deque[Any] = deque()
        self._lost: deque[Crash] = deque()
        self._start()

    def submit(self, request: Request) -> None:
        self._pending.append(self._handle.measure.remote(request))

    def poll(self, timeout_s: float) -> Outcome | None:
        if self._lost:
            return self._lost.popleft()
        if not self._pending:
            time.sleep(timeout_s)
        elif self._ray.wait([self._pending[0]], timeout=timeout_s)[0]:
            try:
                answer = self._ray.get(self._pending.popleft())
            except self._ray.exceptions.RayError as error:
                return self._died(_cause(error))
            if self.is_ready:
                return answer if isinstance(answer, Crash) else list(answer)
            self._greeted(*answer)
        return None

    def check_model(self) -> None:
        if self.is_ready and self.manifest and self._cluster.model not in (None, _model(self.manifest)):
            self._retire("it is another device, {} with {} processors".format(*_model(self.manifest)))

    def close(self) -> None:
        self.is_ready = False
        self._pending.clear()
        self._ray.kill(self._handle)

    def _start(self) -> None:
        self.is_ready = False
        self._handle = self._type.remote()
        self._pending.append(self._handle.start.remote(self._cluster.kind, self._cluster.algorithms))

    def _greeted(self, manifest: Manifest, revisions: list[int]) -> None:
        self.manifest, self.is_ready = manifest, True
        if revisions != [each.revision for each in self._cluster.algorithms]:
            self._retire("its algosel has other revisions of the algorithms than this one")
        self.check_model()

    def _died(self, reason: str) -> Crash | None:
        if not self.is_ready:
            self._retire(reason)
            return None
        self._lost.extend(Crash(None, reason, 0.0, from_outside=True, workers=0) for _ in self._pending)
        self.close()
        self._start()
        return Crash(None, reason, 0.0, from_outside=True)

    def _retire(self, reason: str) -> None:
        self.close()
        self.is_retired = True
        self._cluster.report_loss(f"on {self._host}, {reason}")


class Node:
    """What runs on a node: a local worker, so that faults and hangs are handled as anywhere else."""

    def start(self, kind: str, algorithms: Sequence[Algorithm[Any, Any]]) -> tuple[Manifest, list[int]]:
        """What it measures on, and its own revisions of the algorithms, whose classes travel by name."""
        self._device = backends.BY_KIND[kind].describe()
        self._worker = start_worker(self._device, {})
        self._compiled: set[Kernel] = set()
        while not self._worker.is_ready:
            self._worker.poll(_POLL_S)
        return manifest_of(self._device), [each.revision for each in algorithms]

    def measure(self, request: Request) -> Outcome:
        entries = (Entry.of(each, request.problem, self._device) for each in request.candidates)
        if missing := {binary for entry in entries for binary in entry.binaries} - self._compiled:
            # The worker meets any failure again, and makes it the candidate's result.
            list(compiler.compile_all(missing, self._device.arch))
            self._compiled |= missing
        outcome: Outcome = self._worker.ask(request)
        return outcome
