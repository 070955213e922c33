"""Runs a GPU Program on the CPU, so that kernels are tested where there is no GPU.

Every load and store is checked: against the bounds of the buffers and of shared memory, for alignment,
and for coming after `wait_for_inputs`. Output, workspace and shared memory start as NaN.
"""

import numpy as np

from algosel import reference
from algosel.backends.cpu import storage
from algosel.backends.cuda.program import Launch, Slot, TensorMap
from algosel.device import H100
from tests.support.emulator import build, machine
from tests.support.emulator.build import EmulationError, missing

__all__ = ["EmulationError", "can_run", "check", "check_exactly", "missing", "operands", "run"]

_MEMORY_ORDER = {"nchw": (0, 1, 2, 3), "nhwc": (0, 2, 3, 1)}


def can_run(program):
    """Hopper's tensor maps, clusters and instructions are not emulated."""
    return not any(
        step.cluster > 1
        or any(isinstance(argument, TensorMap) for argument in step.arguments)
        or build.has_own_ptx(step.kernel)
        for step in (*program.all_steps, *program.filter_steps, *program.steps)
        if isinstance(step, Launch)
    )


def _upload(array, precision):
    stored = np.ascontiguousarray(storage.to_storage(array, precision)).reshape(-1).view(np.uint8)
    buffer = machine.allocate(stored.size)
    buffer[:] = stored
    return buffer


def _run_steps(steps, memory, arch):
    for step in steps:
        if isinstance(step, Launch):
            machine.execute(build.compile_kernel(step.kernel, arch), step, memory)
        else:
            machine.transform(step, memory)


def run(program, problem, x, w, bias=None, *, arch=90, prepared=False):
    """Takes NCHW and KCRS float arrays, whatever the problem's layouts, and returns NCHW float32.

    `prepared` runs the filter steps apart from the others, as `algosel.prepare` does.
    """
    if not can_run(program):
        raise EmulationError("the program uses features of Hopper that are not emulated")
    order = _MEMORY_ORDER[problem.layout]
    memory = {
        Slot.INPUT: _upload(x.transpose(order), problem.precision),
        Slot.WEIGHT: _upload(w.transpose(_MEMORY_ORDER[problem.weight_layout]), problem.precision),
        Slot.OUTPUT: machine.allocate(problem.output_bytes),
        Slot.SCRATCH: machine.allocate(program.scratch_bytes),
        Slot.FILTERS: machine.allocate(program.filter_bytes),
    }
    if bias is not None:
        memory[Slot.BIAS] = _upload(bias, problem.precision)
    if prepared:
        visible = Slot.WEIGHT, Slot.SCRATCH, Slot.FILTERS
        _run_steps(program.filter_steps, {slot: memory[slot] for slot in visible}, arch)
        memory[Slot.SCRATCH][:] = machine.GARBAGE
    _run_steps(program.steps if prepared else program.all_steps, memory, arch)
    stored = memory[Slot.OUTPUT].view(storage.dtype_of(problem.precision))
    stored = stored.reshape([problem.output_shape[axis] for axis in order])
    return storage.to_float32(stored, problem.precision).transpose(np.argsort(order))


def operands(problem, rng, positive=False):
    """Random input, weights and bias (or None) that the problem's precision holds exactly."""

    def draw(shape, scale=1.0):
        values = scale * (rng.random(shape) if positive else rng.standard_normal(shape))
        return storage.to_float32(storage.to_storage(values, problem.precision), problem.precision)

    scale = 8 / problem.terms if positive else problem.terms**-0.5  # outputs where activations bend
    bias = draw(problem.k) if problem.bias else None
    return draw(problem.input_shape), draw(problem.weight_shape, scale), bias


def check(problem, candidate, device=H100, *, seed=0, positive=False, prepared=False):
    """Asserts that the candidate is within its error bound on random data, and returns the errors."""
    program, rng = candidate.plan(problem, device), np.random.default_rng(seed)
    results, expected = [], []
    # The bounds hold over 1,024 outputs or more, so draws of a smaller problem are pooled.
    for _ in range(-(-1024 * problem.element_bytes // problem.output_bytes)):
        x, w, bias = operands(problem, rng, positive)
        results.append(run(program, problem, x, w, bias, arch=device.arch, prepared=prepared))
        expected.append(reference.convolve(problem, x, w, bias))
    errors = reference.errors(np.concatenate(results), np.concatenate(expected))
    bound = reference.error_bound(problem, candidate.family)
    if not errors.within(bound):
        wrong = np.argwhere(~(abs(results[0] - expected[0]) <= 4 * bound * abs(expected[0]).max()))
        raise AssertionError(
            f"{candidate.id} on {problem}: {errors}, bound {bound:g}; {len(wrong)} of {results[0].size} "
            f"outputs are off, first at (n, k, p, q) = {wrong[:6].tolist()}"
        )
    return errors


def check_exactly(problem, candidate, device=H100):
    """On -1 and 1 every sum is exact, so that a single missing term shows, however few the outputs are."""
    drawn = operands(problem, np.random.default_rng(0))
    x, w, bias = (each if each is None else np.sign(each) for each in drawn)
    result = run(candidate.plan(problem, device), problem, x, w, bias, arch=device.arch)
    np.testing.assert_array_equal(result, reference.convolve(problem, x, w, bias), candidate.id)
