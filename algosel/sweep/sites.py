"""Where a sweep measures: this machine, or a cluster."""

from typing import Protocol

from algosel import backends
from algosel.device import Device
from algosel.measurements import Manifest
from algosel.sweep.meter import Request, Result, start_worker
from algosel.sweep.worker import Crash

Outcome = list[Result] | Crash


class Worker(Protocol):
    """Measures on one device, here or elsewhere. It gives one outcome for each request, in their order."""

    is_ready: bool

    def submit(self, request: Request) -> None: ...

    def poll(self, timeout_s: float) -> Outcome | None: ...

    def close(self) -> None: ...


class Site(Protocol):
    manifest: Manifest
    compiles_ahead: bool  # its workers load kernels from this process's cache

    def workers(self) -> list[Worker]:
        """Started; the caller closes them."""


class ThisMachine:
    def __init__(self, device: Device) -> None:
        self.manifest = manifest_of(device)
        self.compiles_ahead = not backends.of(device).is_host

    def workers(self) -> list[Worker]:
        device = self.manifest.device
        return [start_worker(device, each) for each in backends.of(device).worker_environments(device)]


def manifest_of(device: Device) -> Manifest:
    backend = backends.of(device)
    return Manifest(device=device, driver=backend.versions(), method=backend.timing_method)
