"""Faults that people report of convolution libraries, each tried on every candidate through `conv2d`.

A subclass named `Test...` sets `xp`, the array library.
"""

import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest

import algosel
from algosel import Problem, reference
from algosel.algorithms.contract import FAMILIES
from tests.support.emulator import operands

WINDOW = {"r": 3, "s": 3, "padding": 1, "bias": True}
DENSE = Problem(n=3, c=16, h=12, w=12, k=16, **WINDOW)
LAYERS = DENSE, replace(DENSE, groups=16), replace(DENSE, r=1, s=1, padding=0)
MANY = 65536 + 8  # more than a grid holds along y or z
LARGE = {
    "images": Problem(n=MANY, c=8, h=2, w=2, k=8, **WINDOW),
    "depthwise images": Problem(n=MANY, c=8, h=2, w=2, k=8, groups=8, **WINDOW),
    "channels": Problem(n=1, c=MANY, h=3, w=3, k=8, **WINDOW),
    "filters": Problem(n=1, c=8, h=3, w=3, k=MANY, **WINDOW),
    "groups": Problem(n=1, c=MANY, h=3, w=3, k=MANY, groups=MANY, **WINDOW),
}


def misaligned(xp, array):
    return xp.concatenate([array.ravel()[:1], array.ravel()])[1:].reshape(array.shape)


def read_only(xp, array):
    view = array.view()
    if xp is np:  # CuPy has no such arrays
        view.flags.writeable = False
    return view


VIEWS = {
    "sliced": lambda xp, array: xp.repeat(array, 2, axis=-1)[..., ::2],
    "transposed": lambda xp, array: array.swapaxes(-1, -min(2, array.ndim)),
    "flipped": lambda xp, array: array[::-1],
    "broadcast": lambda xp, array: xp.broadcast_to(array[:1], array.shape),
    "misaligned": misaligned,
    "read-only": read_only,
}


class Faults:
    xp = None

    def get(self, array):
        return array

    def load(self, decisions):
        """May get the candidates ready all at once."""

    def own_stream(self):
        return nullcontext()

    def cases(self, *problems, positive=False):
        """For each candidate of each problem: a function that runs it, the arrays, and the candidate."""
        arrays, decisions = [], []
        for problem in problems:
            dtype = "float16" if problem.precision == "fp16" else "float32"
            drawn = operands(problem, np.random.default_rng(0), positive)
            arrays.append([self.xp.asarray(each, dtype) for each in drawn])
            decisions.append(algosel.explain(*arrays[-1], padding=problem.padding, groups=problem.groups))
        self.load(decisions)
        for decision, each in zip(decisions, arrays, strict=True):
            for candidate in decision.candidates:
                yield Pinned(self, decision.problem, candidate), [array.copy() for array in each]

    def check_running_out_of_memory(self, scarcity, problem):
        """Inside `scarcity()`, the result fits but the workspace of some candidates does not."""
        cases, fell_back = list(self.cases(problem)), set()
        last_resort = next(pinned for pinned, _ in reversed(cases) if not pinned.candidate.workspace_bytes)
        expected = last_resort.expected(*cases[0][1])
        for pinned, arrays in cases:
            with warnings.catch_warnings(record=True) as caught, scarcity():
                warnings.simplefilter("always")
                y = pinned(*arrays, algorithm=[pinned.candidate.id, last_resort.candidate.id])
            pinned.compare(y, expected)
            if any("out of memory" in str(each.message) for each in caught):
                fell_back.add(pinned.candidate.family)
            del y
        assert len(fell_back) >= 2

    def test_the_layers_reach_every_family(self):
        assert {pinned.candidate.family for pinned, _ in self.cases(*LAYERS)} == set(FAMILIES)

    @pytest.mark.parametrize("kind", VIEWS)
    def test_a_view_gives_the_bits_of_its_copy(self, kind):
        for pinned, arrays in self.cases(*LAYERS):
            for which in range(3):
                viewed = [
                    VIEWS[kind](self.xp, each) if at == which else each for at, each in enumerate(arrays)
                ]
                copies = [self.xp.array(each, order="C") for each in viewed]
                assert (pinned(*viewed) == pinned(*copies)).all(), pinned

    @pytest.mark.parametrize("shift", [0, 64])
    def test_out_may_overlap_the_input(self, shift):
        for pinned, (x, w, bias) in self.cases(*LAYERS):
            memory = self.xp.concatenate([x.ravel(), x.ravel()])
            moved, out = (memory[start : start + x.size].reshape(x.shape) for start in (0, shift))
            pinned.check(pinned(moved, w, bias, out=out), x, w, bias)

    def test_weights_changed_in_place_are_seen(self):
        for pinned, (x, w, bias) in self.cases(*LAYERS):
            pinned(x, w, bias)
            w *= -2
            bias += 1
            pinned.check(pinned(x, w, bias), x, w, bias)

    @pytest.mark.parametrize("poison", [np.nan, np.inf])
    def test_one_bad_value_stays_in_its_sample_and_with_direct_in_its_windows(self, poison):
        for pinned, (x, w, bias) in self.cases(*LAYERS):
            clean = self.get(pinned(x, w, bias))
            x[1, 5, 11, 11] = poison
            y = self.get(pinned(x, w, bias))
            assert np.array_equal(y[::2], clean[::2]) and not np.isfinite(y[1]).all(), pinned
            if pinned.candidate.family == "direct":
                assert np.array_equal(np.isfinite(y), np.isfinite(pinned.expected(x, w, bias))), pinned

    @pytest.mark.parametrize(("precision", "largest"), [("fp32", 1e33), ("fp16", 65000)])
    @pytest.mark.parametrize("positive", [False, True])
    def test_large_inputs_within_the_stated_range_do_not_overflow(self, precision, largest, positive):
        for pinned, (x, w, bias) in self.cases(replace(DENSE, precision=precision), positive=positive):
            x = self.xp.sign(x) * x.dtype.type(largest)
            w /= abs(w).sum(axis=(1, 2, 3)).max() * 1.01
            pinned.check(pinned(x, w, bias), x, w, bias)

    @pytest.mark.parametrize("name", LARGE)
    def test_over_65535(self, name):
        expected = None
        for pinned, arrays in self.cases(LARGE[name]):
            expected = pinned.expected(*arrays) if expected is None else expected
            pinned.compare(pinned(*arrays), expected)

    def test_eight_threads_at_once(self):
        cases = list(self.cases(*LAYERS))
        expected = [self.get(pinned(*arrays)) for pinned, arrays in cases]

        def work(scale):
            with self.own_stream():
                results = [pinned(x * scale, w, bias * scale) for pinned, (x, w, bias) in cases]
                return [self.get(y) / scale for y in results]

        with ThreadPoolExecutor(8) as pool:
            for results in pool.map(work, [2**power for power in range(8)]):  # these scale without rounding
                for (pinned, _), actual, wanted in zip(cases, results, expected, strict=True):
                    assert np.array_equal(actual, wanted), pinned


class Pinned:
    """`conv2d` held to one candidate."""

    def __init__(self, faults, problem, candidate):
        self._get, self.problem, self.candidate = faults.get, problem, candidate

    def __call__(self, *arrays, **options):
        window = {"padding": self.problem.padding, "groups": self.problem.groups}
        return algosel.conv2d(*arrays, **window, **{"algorithm": self.candidate.id, **options})

    def __repr__(self):
        return f"{self.candidate.id} on {self.problem}"

    def expected(self, *arrays):
        with np.errstate(invalid="ignore"):
            return reference.convolve(self.problem, *map(self._get, arrays))

    def compare(self, y, expected):
        errors = reference.errors(self._get(y), expected)
        assert errors.within(reference.error_bound(self.problem, self.candidate.family)), f"{self}: {errors}"

    def check(self, y, *arrays):
        self.compare(y, self.expected(*arrays))
