"""Filters a CuPy image with algosel and with cupyx.scipy.ndimage, and prints their times. Needs a GPU."""

import cupy
import numpy as np
from cupyx.profiler import benchmark
from cupyx.scipy import ndimage

import algosel


def with_algosel(image: cupy.ndarray, taps: cupy.ndarray) -> cupy.ndarray:
    return algosel.conv2d(image[None], taps[None, None], padding="same")[0]


def with_cupyx(image: cupy.ndarray, taps: cupy.ndarray) -> cupy.ndarray:
    return ndimage.correlate(image, taps, mode="constant")


rng = np.random.default_rng(0)
image = cupy.asarray(rng.random((4096, 4096), np.float32))
print("| Filter on 4096x4096 | cupyx.scipy, ms | algosel, ms | Speed-up |\n|---|---|---|---|")
for side in (3, 7, 15, 31):
    taps = cupy.asarray(rng.random((side, side), np.float32) / side**2)
    assert abs(with_algosel(image, taps) - with_cupyx(image, taps)).max() < 1e-4
    theirs_ms, ours_ms = (
        1e3 * benchmark(each, (image, taps), n_repeat=20).gpu_times.mean()
        for each in (with_cupyx, with_algosel)
    )
    print(f"| {side}x{side} | {theirs_ms:.2f} | {ours_ms:.2f} | {theirs_ms / ours_ms:.1f} |")
