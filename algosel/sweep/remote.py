"""What runs on a cluster's node: a local worker, so that faults and hangs are handled as anywhere else."""

from collections.abc import Sequence
from typing import Any

from algosel import backends
from algosel.algorithms.contract import Algorithm
from algosel.backends.cuda import compiler
from algosel.backends.cuda.program import Kernel
from algosel.measurements import Manifest
from algosel.sweep.jobs import Entry
from algosel.sweep.meter import Request
from algosel.sweep.meter_process import start_worker
from algosel.sweep.sites import Outcome, manifest_of

_POLL_S = 0.5


class Node:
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
