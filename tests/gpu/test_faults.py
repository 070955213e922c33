"""The reported kinds of fault, over every GPU candidate."""

from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest

import algosel
from algosel.backends.cuda import driver
from tests.support import gpu
from tests.support.faults import DENSE, Faults

cupy = pytest.importorskip("cupy")


class TestOnTheGpu(Faults):
    xp = cupy

    def get(self, array):
        return array.get()

    def load(self, decisions):
        device = driver.describe(0)
        gpu.compile_all(
            each.candidate.plan(decision.problem, device)
            for decision in decisions
            for each in decision.candidates
        )

    def own_stream(self):
        return cupy.cuda.Stream(non_blocking=True)

    def test_out_of_memory_runs_a_candidate_that_fits(self):
        problem = replace(DENSE, n=8, c=64, k=64, h=28, w=28)

        @contextmanager
        def scarcity():
            pool = cupy.cuda.MemoryPool()
            pool.set_limit(problem.output_bytes + 4096)
            with cupy.cuda.using_allocator(pool.malloc):
                yield

        self.check_running_out_of_memory(scarcity, problem)

    @pytest.mark.parametrize("layout", ["nchw", "nhwc"])
    def test_one_sample_of_over_two_to_the_31_elements(self, layout):
        """The image repeats down its height, so its last rows must give what a short image's do."""
        c, period, w, repeats = 16, 8, 4096, 4100
        if cupy.cuda.Device().mem_info[0] < 16 << 30:
            pytest.skip("needs 16 GiB of GPU memory")
        rng = np.random.default_rng(0)
        rows, filters = (
            cupy.asarray(rng.integers(-1, 2, shape), "float16") for shape in ((1, c, period, w), (c, c, 3, 3))
        )

        def image(repeats):
            if layout == "nchw":
                return cupy.tile(rows, (1, 1, repeats, 1))
            return cupy.tile(rows.transpose(0, 2, 3, 1).copy(), (1, repeats, 1, 1)).transpose(0, 3, 1, 2)

        x = image(repeats)
        expected = algosel.conv2d(image(3), filters, padding=1, algorithm="direct")[:, :, period:]
        decision = algosel.explain(x, filters, padding=1)
        assert x.size > 2**31 and (decision.problem.n, decision.problem.layout) == (1, layout)
        best_of_each = {each.id.partition(":")[0]: each for each in reversed(decision.candidates)}.values()
        gpu.compile_all(each.candidate.plan(decision.problem, driver.describe(0)) for each in best_of_each)
        for each in best_of_each:
            y = algosel.conv2d(x, filters, padding=1, algorithm=each.id)
            assert abs(y[:, :, -2 * period :] - expected).max() < 0.25, (
                each.id
            )  # the true outputs are integers
            assert abs(y[:, :, period : 2 * period] - expected[:, :, :period]).max() < 0.25, each.id
            del y
        del x
        cupy.get_default_memory_pool().free_all_blocks()
