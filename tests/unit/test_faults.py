"""The reported kinds of fault, over every CPU candidate."""

from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest

from algosel.backends.cpu import scratch
from tests.support.faults import DENSE, Faults


class TestOnTheCpu(Faults):
    xp = np

    def test_out_of_memory_runs_a_candidate_that_fits(self):
        lend = scratch.Buffers.__enter__

        def lend_little(buffers):
            if 4 * sum(buffers._sizes) > 1 << 20:
                raise MemoryError
            return lend(buffers)

        @contextmanager
        def scarcity():
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(scratch.Buffers, "__enter__", lend_little)
                yield

        self.check_running_out_of_memory(scarcity, replace(DENSE, c=128, k=128, h=40, w=40))
