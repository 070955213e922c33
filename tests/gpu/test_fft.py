"""What only real cuFFT can show: planning inside a capture, and graphs that outlive their owners."""

import gc

import numpy as np

from algosel import reference
from algosel.algorithms.cuda.fft.algorithm import Fft
from algosel.backends.cuda import driver
from algosel.backends.cuda.launcher import Executable
from algosel.problem import Problem
from tests.support.gpus import candidates_of


def test_a_graph_that_planned_its_transforms_replays_after_all_caches_are_emptied():
    import cupy

    problem = Problem(n=3, c=2, h=5, w=700, k=5, r=3, s=301, padding=(1, 0))  # a tile of no other test
    device, rng = driver.describe(0), np.random.default_rng(0)
    program = candidates_of(Fft(), problem, device)[0].plan(problem, device)
    x, w = (rng.standard_normal(shape, np.float32) for shape in (problem.input_shape, problem.weight_shape))
    x[1] = np.nan
    arrays = cupy.asarray(x), cupy.asarray(w), cupy.zeros(problem.output_shape, np.float32)
    workspace = cupy.empty(program.workspace_bytes, np.uint8)
    x_at, w_at, y_at = (array.data.ptr for array in arrays)
    cupy.cuda.Device().synchronize()

    stream = cupy.cuda.Stream(non_blocking=True)
    stream.begin_capture(cupy.cuda.runtime.streamCaptureModeGlobal)
    try:
        Executable(program, 0, problem.operands)((x_at, w_at, y_at), workspace.data.ptr, stream.ptr)
    finally:
        graph = stream.end_capture()
    gc.collect()
    cupy.fft.config.get_plan_cache().clear()
    cupy.get_default_memory_pool().free_all_blocks()
    graph.launch(stream)
    stream.synchronize()

    expected = reference.convolve(problem, x, w)[::2]
    assert reference.errors(arrays[2].get()[::2], expected).within(reference.error_bound(problem, "fft"))
