"""A `Meter` in a worker process. Each worker imports this, so it must not bring in pandas."""

from collections.abc import Mapping
from functools import partial

from algosel import backends
from algosel.device import Device
from algosel.sweep.meter import Meter, Request, Result
from algosel.sweep.worker import Announce, Handler, WorkerProcess

# A worker is taken to hang after its patience, plus this multiple of the estimate of what it runs.
_PATIENCE_ESTIMATES = 200
_SETUP_PATIENCE_S = 60.0  # to start, to make operands, and to load what loads slowly


def start_worker(device: Device, environment: Mapping[str, str]) -> WorkerProcess:
    begin = partial(_begin, device, backends.of(device).patience_s)
    return WorkerProcess(begin, environment, _SETUP_PATIENCE_S)


def _begin(device: Device, patience_s: float) -> Handler:
    meter = Meter(device)

    def handle(request: Request, announce: Announce) -> list[Result]:
        extra_s = [_PATIENCE_ESTIMATES * each.cost.time_us / 1e6 for each in request.candidates]

        def watch(index: int, loading: bool) -> None:
            announce(index, extra_s[index] + (_SETUP_PATIENCE_S if loading else patience_s))

        announce(None, extra_s[0] + _SETUP_PATIENCE_S)
        return meter.answer(request, watch)

    return handle
