"""What runs on a cluster's node: a local worker, so that faults and hangs are handled as anywhere else."""

import hashlib
from contextlib import suppress
from pathlib import Path

import joblib

from algosel.backends import cpu
from algosel.backends.cuda import compiler, driver
from algosel.backends.cuda.program import Kernel
from algosel.device import Device
from algosel.errors import BackendError
from algosel.measurements import Manifest
from algosel.resources import data_folder
from algosel.sweep.jobs import Entry
from algosel.sweep.sites import manifest_of
from algosel.sweep.worker import Outcome, Request, Worker

_POLL_S = 0.5


def code_digest() -> str:
    """Fingerprints are taken where the sweep runs, so a node must have the same kernels and algorithms."""
    algorithms = Path(__file__).parents[1] / "algorithms"
    paths = [*sorted(algorithms.rglob("*.py")), *sorted(data_folder("kernels").rglob("*.cu*"))]
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()


class Node:
    def start(self, kind: str) -> tuple[Manifest, str]:
        """What it measures on, and its `code_digest`."""
        self._device = driver.describe(0) if kind == "cuda" else cpu.describe()
        self._worker = Worker(self._device)
        self._compiled: set[Kernel] = set()
        while not self._worker.is_ready:
            self._worker.poll(_POLL_S)
        return manifest_of(self._device), code_digest()

    def measure(self, request: Request) -> Outcome:
        entries = (Entry.of(each, request.problem, self._device) for each in request.candidates)
        if missing := {binary for entry in entries for binary in entry.binaries} - self._compiled:
            joblib.Parallel(-1, "threading")(joblib.delayed(_compile)(each, self._device) for each in missing)
            self._compiled |= missing
        self._worker.submit(request)
        while (outcome := self._worker.poll(_POLL_S)) is None:
            pass
        return outcome


def _compile(binary: Kernel, device: Device) -> None:
    with suppress(BackendError):  # the worker meets it again, and makes it the candidate's result
        compiler.cubin(binary, device.arch)
