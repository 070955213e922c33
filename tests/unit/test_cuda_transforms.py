"""The host side of the cuFFT steps, against a stand-in for CuPy and the driver."""

from contextlib import contextmanager
from functools import cache
from types import SimpleNamespace

import pytest

from algosel.backends.cuda import driver, transforms
from algosel.backends.cuda.program import SCRATCH, Slot
from algosel.backends.cuda.transforms import Transforms
from algosel.errors import BackendError

ADDRESSES = tuple((slot == Slot.SCRATCH) << 20 for slot in Slot)
PLANE_BYTES = 16 * 8 * 8


class FakeCuda:
    """A plan wants a work area as large as its data, and its handle is its batch size."""

    CUFFT_C2C, CUFFT_FORWARD, CUFFT_INVERSE = 0x29, -1, 1
    CUstreamCaptureMode = SimpleNamespace(CU_STREAM_CAPTURE_MODE_RELAXED="relaxed")

    def __init__(self):
        self.planned, self.ran, self.mode, self.context, self.status = [], [], "global", 1, 0

    def cuCtxGetCurrent(self):
        return 0, self.context

    def cuThreadExchangeStreamCaptureMode(self, mode):
        self.mode, previous = mode, self.mode
        return 0, previous

    @contextmanager
    def using_allocator(self, allocator):
        self.allocator = allocator
        yield

    def PlanNd(self, shape, inembed, istride, idist, onembed, ostride, odist, kind, batch, order, axis, size):
        self.planned.append((batch, self.mode))
        self.allocator(batch * idist * 8)
        return SimpleNamespace(handle=batch)

    def cufftSetStream(self, handle, stream):
        self.stream = stream
        return self.status

    def cufftSetWorkArea(self, handle, address):
        self.work_area = address
        return 0

    def check_result(self, status):
        if status:
            raise RuntimeError("CUFFT_INVALID_PLAN")

    def execC2C(self, handle, source, target, direction):
        self.ran.append(
            (
                handle,
                (source - ADDRESSES[Slot.SCRATCH]) // PLANE_BYTES,
                direction,
                self.work_area,
                self.stream,
            )
        )


@pytest.fixture
def cuda(monkeypatch):
    fake = FakeCuda()
    for module in (transforms, driver):
        monkeypatch.setattr(module, "api", lambda: fake)
    monkeypatch.setattr(transforms, "require", lambda name: SimpleNamespace(cuda=fake))
    monkeypatch.setattr(transforms, "_cufft", lambda: (fake, fake))
    monkeypatch.setattr(transforms, "_placeholder", lambda context: None)
    monkeypatch.setattr(transforms, "_shared_plan", cache(transforms._Plan))
    return fake


def step(count, work_planes=64, inverse=False):
    return Transforms(SCRATCH, (16, 8), count, inverse, SCRATCH + 65536, work_planes * PLANE_BYTES)


def test_batches_are_powers_of_two_on_the_callers_stream_and_workspace(cuda):
    step(40, inverse=True).load()(ADDRESSES, 7)
    work_area = ADDRESSES[Slot.SCRATCH] + 65536
    assert cuda.ran == [(32, 0, 1, work_area, 7), (8, 32, 1, work_area, 7)]


def test_plans_are_shared_within_a_context_only(cuda):
    step(32).load()
    step(32, inverse=True).load()
    assert len(cuda.planned) == 1
    cuda.context = 2
    step(32).load()
    assert len(cuda.planned) == 2


def test_planning_does_not_end_a_capture(cuda):
    step(8).load()
    assert (cuda.planned, cuda.mode) == ([(8, "relaxed")], "global")


def test_batches_shrink_to_fit_the_work_area(cuda):
    step(20, work_planes=9).load()(ADDRESSES, 0)
    assert [call[:2] for call in cuda.ran] == [(8, 0), (8, 8), (4, 16)]


def test_a_work_area_too_small_for_one_transform_is_an_error(cuda):
    with pytest.raises(BackendError, match="cuFFT needs 1,024 bytes"):
        step(4, work_planes=0).load()


def test_a_failure_of_cufft_is_ours_to_report(cuda):
    cuda.status = 1
    with pytest.raises(BackendError, match="CUFFT_INVALID_PLAN"):
        step(4).load()(ADDRESSES, 0)
