"""Runs candidates on the GPU between NaN guard bands and compares them with the float64 reference."""

import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np

from algosel import reference
from algosel.algorithms.registry import candidates
from algosel.backends.cpu import storage
from algosel.backends.cuda import compiler, driver
from algosel.backends.cuda.launcher import Executable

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
    return np.moveaxis(array, 1, -1) if layout == "nhwc" and array.ndim > 1 else array


@dataclass(frozen=True)
class Draw:
    kind: str
    read: list[np.ndarray]  # both in the order of the problem's operands
    expected: tuple[np.ndarray, ...]

    @classmethod
    def of(cls, kind, problem, read):
        return cls(kind, read, reference.compute(problem, *read))


def random_operands(problem, rng, positive=False):
    """Those that the problem reads, exact in its precision, and scaled to results where activations bend."""
    scales = [1.0, 8 / problem.terms if positive else problem.terms**-0.5, 1.0, 1.0]
    if problem.direction == "weight_grad":  # one operand alone would be too small for fp16
        scales = [scales[1] ** 0.5] * 2
    draw, precision = rng.random if positive else rng.standard_normal, problem.precision
    read = (each for each in problem.operands if not each.written)
    drawn = (scale * draw(each.shape) for each, scale in zip(read, scales, strict=False))
    return [storage.to_float32(storage.to_storage(each, precision), precision) for each in drawn]


def draws(problem):
    """Signed and all-positive data for the bounds, and small integers, on which a race shows exactly."""
    rng = np.random.default_rng(0)
    data = {"signed": random_operands(problem, rng), "positive": random_operands(problem, rng, positive=True)}
    if problem.activation in (None, "relu", "relu6"):
        data["integers"] = [np.sign(each) for each in data["signed"]]
    return [Draw.of(kind, problem, arrays) for kind, arrays in data.items()]


def upload(problem, *arrays):
    """The operands that the problem reads. A None, as for an absent bias, is passed on."""
    return [
        None if array is None else Guarded.holding(array, operand.precision, operand.layout)
        for array, operand in zip(arrays, problem.operands, strict=False)
    ]


def run_all(executable, problem, *inputs):
    """Returns each written operand in memory order, and whether the guard bands are intact, on the GPU."""
    results = [Guarded(each.size_bytes) for each in problem.operands if each.written]
    workspace = Guarded(executable.workspace_bytes, 4096)
    executable([each.address for each in (*inputs, *results) if each], workspace.address, 0)
    intact = workspace.intact()
    for each in results:
        intact &= each.intact()
    return [each.values(problem.precision) for each in results], intact


def run(executable, problem, *inputs):
    """The same for the last written operand alone."""
    results, intact = run_all(executable, problem, *inputs)
    return results[-1], intact


def faults(problem, plans, all_draws):
    """A sentence for each failure of `plans`, which are pairs of a candidate and its program."""
    cupy, precision = driver.require("cupy"), problem.precision
    executables, found = [Executable(program, 0, problem.operands) for _, program in plans], []
    written = [each for each in problem.operands if each.written]
    for draw in all_draws:
        inputs, expected = upload(problem, *draw.read), draw.expected
        if draw.kind == "integers":
            expected = [
                storage.to_float32(storage.to_storage(each, precision), precision) for each in expected
            ]
        wanted = [
            cupy.asarray(in_memory_order(each, operand.layout).ravel(), np.float64)
            for each, operand in zip(expected, written, strict=True)
        ]
        figures = []
        for executable in executables:
            results, intact = run_all(executable, problem, *inputs)
            for values, right in zip(results, wanted, strict=True):
                error = abs(values - right)
                figures += [error.dot(error), error.max(), intact.astype(np.float64)]
        table = cupy.stack(figures).get().reshape(len(plans), len(written), 3)
        for index, operand in enumerate(written):
            norm, largest = _scales(problem, expected[index])
            for (candidate, _), (squares, peak, intact) in zip(plans, table[:, index], strict=True):
                errors = reference.Errors(squares**0.5 / norm, peak / largest)
                if draw.kind == "integers":
                    right = peak == 0 or (candidate.family in ("winograd", "fft") and np.isfinite(peak))
                else:
                    right = errors.within(reference.error_bound(problem, candidate.family))
                if not (right and intact):
                    where = f"{candidate.id} on {problem}, {draw.kind} {operand.role}"
                    found.append(f"{where}: {errors}" + ", overran" * (not intact))
    return found


def _scales(problem, expected):
    """What the L2 and the peak error are relative to."""
    norm, largest = np.linalg.norm(expected) or 1.0, abs(expected).max() or 1.0
    if problem.direction == "forward" or np.count_nonzero(expected) >= 1024:
        return norm, largest
    # Among so few, one cancelling sum would decide. So only the peak counts, against a usual value at least.
    return np.inf, max(largest, problem.terms**0.25 if expected.ndim == 1 else 1.0)


def compiled_plans(cases):
    """A case is a problem, a device and candidates. For each, pairs of a candidate and its program."""
    plans = [[(each, each.plan(problem, device)) for each in found] for problem, device, found in cases]
    compile_all(program for each in plans for _, program in each)
    return plans


def faults_of(cases):
    assert all(found for _, _, found in cases), "every problem needs a candidate"
    problems = [problem for problem, _, _ in cases]
    checks = zip(problems, compiled_plans(cases), in_parallel(draws, problems), strict=True)
    return [fault for check in checks for fault in faults(*check)]


def cases_of(problems, wanted=lambda candidate: True, **changes):
    """The problems with their `wanted` candidates, on this GPU with these changes to its description."""
    device = replace(driver.describe(0), **changes)
    return [(each, device, list(filter(wanted, candidates(each, device)[0]))) for each in problems]
