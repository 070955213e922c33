"""The host side of the cuFFT steps, against a stand-in for cuFFT and the driver."""

import ctypes
import math
from functools import cache
from types import SimpleNamespace

import pytest

from algosel.backends.cuda import capture, driver, transforms
from algosel.backends.cuda.program import SCRATCH, Slot
from algosel.backends.cuda.transforms import Transforms
from algosel.errors import BackendError

ADDRESSES = tuple((slot == Slot.SCRATCH) << 20 for slot in Slot)
PLANE_BYTES = 16 * 8 * 8


class FakeCuda:
    """A plan wants a work area as large as its data."""

    CUstreamCaptureMode = SimpleNamespace(CU_STREAM_CAPTURE_MODE_RELAXED="relaxed")

    def __init__(self):
        self.planned, self.ran, self.mode, self.context = [], [], "global", 1
        self.batches, self.allocating = {}, set()
        self.run_status = self.plan_status = self.default_stream_status = 0

    def cuCtxGetCurrent(self):
        return 0, self.context

    def cuThreadExchangeStreamCaptureMode(self, mode):
        self.mode, previous = mode, self.mode
        return 0, previous

    def cuStreamIsCapturing(self, stream):
        return self.default_stream_status, 0

    def cufftCreate(self, handle):
        handle[0] = len(self.planned) + 1
        self.batches[handle[0]] = None
        self.allocating.add(handle[0])
        return 0

    def cufftDestroy(self, handle):
        del self.batches[handle]
        return 0

    def cufftSetAutoAllocation(self, handle, wanted):
        if not wanted:
            self.allocating.remove(handle)
        return 0

    def cufftMakePlanMany(self, handle, rank, sizes, *rest):
        *_, batch, work_bytes = rest
        self.planned.append((batch, self.mode))
        self.batches[handle], work_bytes[0] = batch, batch * math.prod(sizes[:rank]) * 8
        return self.plan_status

    def cufftSetStream(self, handle, stream):
        self.stream = stream
        return self.run_status

    def cufftSetWorkArea(self, handle, address):
        self.work_area = address
        return 0

    def cufftExecC2C(self, handle, source, target, direction):
        plane = (source - ADDRESSES[Slot.SCRATCH]) // PLANE_BYTES
        self.ran.append((self.batches[handle], plane, direction, self.work_area, self.stream))
        return 0


@pytest.fixture
def cuda(monkeypatch):
    fake = FakeCuda()
    for module in (transforms, driver):
        monkeypatch.setattr(module, "api", lambda: fake)
    library = SimpleNamespace()  # C functions, so that ctypes converts each argument as it does for cuFFT
    for name, types in transforms._ARGUMENTS.items():
        setattr(library, name, ctypes.CFUNCTYPE(ctypes.c_int, *types)(getattr(fake, name)))
    monkeypatch.setattr(transforms, "_cufft", lambda: library)
    monkeypatch.setattr(transforms, "_shared_plan", cache(transforms._Plan))
    return fake


def step(count, work_planes=64, inverse=False):
    return Transforms(SCRATCH, (16, 8), count, inverse, SCRATCH + 65536, work_planes * PLANE_BYTES)


def test_batches_are_powers_of_two_on_the_callers_stream_and_workspace(cuda):
    step(40, inverse=True).load()(ADDRESSES, 7)
    work_area = ADDRESSES[Slot.SCRATCH] + 65536
    assert cuda.ran == [(32, 0, 1, work_area, 7), (8, 32, 1, work_area, 7)]
    assert not cuda.allocating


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
    cuda.run_status = 1
    with pytest.raises(BackendError, match="run a transform: cufftResult 1"):
        step(4).load()(ADDRESSES, 0)


def test_a_plan_that_fails_is_destroyed_and_tried_again_later(cuda):
    cuda.plan_status = 2
    with pytest.raises(BackendError, match="could not plan 4 transforms"):
        step(4).load()
    assert not cuda.batches
    cuda.plan_status = 0
    step(4).load()
    assert list(cuda.batches.values()) == [4]


def test_nothing_is_planned_while_a_capture_rules_out_the_default_stream(cuda):
    cuda.default_stream_status = 906  # CUDA_ERROR_STREAM_CAPTURE_IMPLICIT
    with pytest.raises(capture.InTheWayError, match="once before the capture"):
        step(4).load()
    assert not cuda.batches


def test_the_installed_cufft_is_found_with_every_function():
    pytest.importorskip("cuda.pathfinder")
    library = transforms._cufft()
    assert {name: getattr(library, name).argtypes for name in transforms._ARGUMENTS} == transforms._ARGUMENTS
