"""Filters a CuPy image with algosel and with cupyx.scipy.ndimage, and prints their times. Needs a GPU."""

import cupy
import cupy.testing
from cupyx.profiler import benchmark
from cupyx.scipy import ndimage

import algosel


def with_algosel(image: cupy.ndarray, taps: cupy.ndarray) -> cupy.ndarray:
    return algosel.conv2d(image[None], taps[None, None], padding="same")[0]


def with_cupyx(image: cupy.ndarray, taps: cupy.ndarray) -> cupy.ndarray:
    return ndimage.correlate(image, taps, mode="constant")


image = cupy.random.rand(4096, 4096, dtype=cupy.float32)
print("| Filter on 4096x4096 | cupyx.scipy, ms | algosel, ms | Speed-up |\n|---|---|---|---|")
for side in (3, 7, 15, 31):
    taps = cupy.random.rand(side, side, dtype=cupy.float32) / side**2
    cupy.testing.assert_allclose(with_algosel(image, taps), with_cupyx(image, taps), atol=1e-4)
    theirs_ms, ours_ms = (
        1e3 * benchmark(each, (image, taps), n_repeat=20).gpu_times.mean()
        for each in (with_cupyx, with_algosel)
    )
    print(f"| {side}x{side} | {theirs_ms:.2f} | {ours_ms:.2f} | {theirs_ms / ours_ms:.1f} |")
