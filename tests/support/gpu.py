"""Runs candidates on the GPU between NaN guard bands and compares them with the float64 reference."""

import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from algosel import reference
from algosel.backends.cpu import storage
from algosel.backends.cuda import compiler, driver
from algosel.backends.cuda.launcher import Executable
from tests.support.emulator import operands

GUARD_BYTES = 4096 + 16  # leaves buffers with no more alignment than a plan may assume
NAN_BYTE = 0xFF


def in_parallel(function, items):
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return list(pool.map(function, items))


def compile_all(programs):
    kernels = set().union(*(program.kernels for program in programs))
    in_parallel(lambda kernel: compiler.cubin(kernel, driver.describe(0).arch), kernels)


class Guarded:
    """Device memory full of NaN, with a band of the same on either side."""

    def __init__(self, size_bytes, guard_bytes=GUARD_BYTES):
        self._whole = driver.require("cupy").full(size_bytes + 2 * guard_bytes, NAN_BYTE, np.uint8)
        self._bands = self._whole[:guard_bytes], self._whole[-guard_bytes:]
        self.bytes = self._whole[guard_bytes:-guard_bytes]
        self.address = self._whole.data.ptr + guard_bytes

    @classmethod
    def holding(cls, array, precision, layout="nchw"):
        stored = np.ascontiguousarray(storage.to_storage(in_memory_order(array, layout), precision))
        buffer = cls(stored.nbytes)
        buffer.bytes.set(stored.reshape(-1).view(np.uint8))
        return buffer

    def intact(self):
        return (self._bands[0] & self._bands[1]).min() == NAN_BYTE

    def values(self, precision):
        stored = self.bytes.view(storage.dtype_of(precision))
        return (stored.astype(np.uint32) << 16).view(np.float32) if precision == "bf16" else stored


def in_memory_order(array, layout):
    return array.transpose(0, 2, 3, 1) if layout == "nhwc" else array


@dataclass(frozen=True)
class Draw:
    kind: str
    x: np.ndarray
    w: np.ndarray
    bias: np.ndarray | None
    expected: np.ndarray


def draws(problem):
    """Signed and all-positive data for the bounds, and small integers, on which a race shows exactly."""
    rng = np.random.default_rng(0)
    data = {"signed": operands(problem, rng), "positive": operands(problem, rng, positive=True)}
    if problem.activation not in ("silu", "gelu"):
        data["integers"] = [each if each is None else np.sign(each) for each in data["signed"]]
    return [Draw(kind, *arrays, reference.convolve(problem, *arrays)) for kind, arrays in data.items()]


def run(executable, problem, x, w, bias):
    """Returns the output's values in memory order and whether the guard bands are intact, on the GPU."""
    y, workspace = Guarded(problem.output_bytes), Guarded(executable.workspace_bytes, 4096)
    executable([each.address for each in (x, w, bias, y) if each], workspace.address, 0)
    return y.values(problem.precision), y.intact() & workspace.intact()


def upload(problem, x, w, bias):
    return (
        Guarded.holding(x, problem.precision, problem.layout),
        Guarded.holding(w, problem.precision, problem.weight_layout),
        None if bias is None else Guarded.holding(bias, problem.precision),
    )


def faults(problem, plans, all_draws):
    """A sentence for each failure of `plans`, which are pairs of a candidate and its program."""
    cupy = driver.require("cupy")
    executables, found = [Executable(program, 0, problem.operands) for _, program in plans], []
    for draw in all_draws:
        inputs, expected = upload(problem, draw.x, draw.w, draw.bias), draw.expected
        if draw.kind == "integers":
            expected = storage.to_float32(storage.to_storage(expected, problem.precision), problem.precision)
        wanted = cupy.asarray(in_memory_order(expected, problem.layout).ravel(), np.float64)
        figures = []
        for executable in executables:
            values, intact = run(executable, problem, *inputs)
            error = abs(values - wanted)
            figures += [error.dot(error), error.max(), intact.astype(np.float64)]
        norm, largest = np.linalg.norm(expected) or 1.0, abs(expected).max() or 1.0
        for (candidate, _), (squares, peak, intact) in zip(
            plans, cupy.stack(figures).get().reshape(-1, 3), strict=True
        ):
            errors = reference.Errors(squares**0.5 / norm, peak / largest)
            if draw.kind == "integers":
                right = peak == 0 or (candidate.family in ("winograd", "fft") and np.isfinite(peak))
            else:
                right = errors.within(reference.error_bound(problem, candidate.family))
            if not (right and intact):
                found.append(
                    f"{candidate.id} on {problem}, {draw.kind}: {errors}" + ", overran" * (not intact)
                )
    return found
