"""GPUs that have not been run, from what their drivers would say."""

from types import SimpleNamespace

import pytest

import algosel
from algosel.algorithms.registry import candidates
from algosel.backends.cuda import driver
from algosel.device import H100
from tests.support.gpus import driver_answers

real = pytest.importorskip("cuda.bindings.driver")
OK = real.CUresult.CUDA_SUCCESS

# TFLOP/s in float32, and in dense fp16 with float32 sums; GB/s.
DATA_SHEETS = {
    "v100": (15.7, 125, 900),
    "t4": (8.1, 65, 320),
    "a100": (19.5, 312, 1555),
    "a10": (31.2, 125, 600),
    "rtx3090": (35.6, 71, 936),
    "rtx4090": (82.6, 165.2, 1008),
    "rtx5090": (104.8, 209.5, 1792),
    "l4": (30.3, 121, 300),
    "l40": (90.5, 181, 864),
    "l40s": (91.6, 362, 864),
    "h20": (44, 148, 4000),
}


@pytest.fixture
def describe(monkeypatch):
    """`driver.describe` of a card, under another name or with other attributes."""

    def described(key, name=None, **changes):
        own_name, attributes = driver_answers(key)
        answers = {f"CU_DEVICE_ATTRIBUTE_{which}": value for which, value in (attributes | changes).items()}
        fake = SimpleNamespace(
            CUdevice_attribute=real.CUdevice_attribute,
            cuDeviceGet=lambda index: (OK, index),
            cuDeviceGetName=lambda length, handle: (OK, (name or own_name).encode() + b"\0"),
            cuDeviceGetAttribute=lambda which, handle: (OK, answers[which.name]),
        )
        monkeypatch.setattr(driver, "api", lambda: fake)
        return driver.describe.__wrapped__(0)

    return described


def test_cards_are_told_apart(describe):
    assert describe("h20", H100.name, MULTIPROCESSOR_COUNT=132) == H100
    assert describe("h20", H100.name, MULTIPROCESSOR_COUNT=16).key == "h100-80gb-hbm3-16sm"
    assert (describe("rtx4090").key, describe("l4").key) == ("geforce-rtx-4090", "l4")


@pytest.mark.parametrize("key", DATA_SHEETS)
def test_rates_are_a_little_under_the_data_sheets(describe, key):
    gpu = describe(key)
    rates = gpu.flops_per_us / 1e6, gpu.tensor_flops_per_us / 1e6, gpu.bytes_per_us / 1e3
    shares = [rate / peak for rate, peak in zip(rates, DATA_SHEETS[key], strict=True)]
    assert min(shares) > 0.75 and max(shares) < 0.92


def test_three_tf32_products_beat_float32_only_where_the_data_sheets_say_so(describe):
    gpus = {key: describe(key) for key in DATA_SHEETS if describe(key).arch >= 80}
    assert [key for key, gpu in gpus.items() if gpu.tensor_flops_per_us / 6 > gpu.flops_per_us] == ["a100"]


@pytest.mark.parametrize(("name", "times"), [("H20-3e", 1), ("H200 NVL", 4), ("GH200 480GB", 4)])
def test_only_an_h20_has_an_h20s_rate(describe, name, times):
    assert (
        describe("h20", f"NVIDIA {name}").tensor_flops_per_us == times * describe("h20").tensor_flops_per_us
    )


@pytest.mark.parametrize("untold", ["MEMORY_CLOCK_RATE", "CLOCK_RATE", "L2_CACHE_SIZE"])
def test_a_gpu_that_reports_zeros_gets_believable_rates(describe, untold):
    thor = describe("thor", **{untold: 0})
    assert thor == describe("thor") and thor.bytes_per_us == pytest.approx(0.9 * 273e3)
    problem = algosel.Problem(n=8, c=64, h=56, w=56, k=64, r=3, s=3, padding=1, precision="fp16")
    floor_us = sum(each.size_bytes for each in problem.operands) / thor.bytes_per_us
    assert 0.3 * floor_us < min(each.cost.time_us for each in candidates(problem, thor)[0]) < 10 * floor_us
