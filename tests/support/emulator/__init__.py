"""Runs a GPU Program on the CPU, so that kernels are tested where there is no GPU.

Every load and store is checked: against the bounds of the buffers and of shared memory, for alignment,
and for coming after `wait_for_inputs`. Output, workspace and shared memory start as NaN.
"""

import numpy as np

from algosel import reference
from algosel.backends.cpu import storage
from algosel.backends.cuda.program import Launch, Slot
from algosel.device import H100
from tests.support.emulator import build, machine
from tests.support.emulator.build import EmulationError, missing

__all__ = ["EmulationError", "can_run", "check", "check_exactly", "missing", "operands", "results", "run"]


def can_run(program):
    """Clusters are not emulated."""
    return all(step.cluster == 1 for step in program.steps if isinstance(step, Launch))


def _order(operand):
    first, *rest = range(len(operand.shape))
    return (first, *rest[1:], *rest[:1]) if operand.layout == "nhwc" else (first, *rest)


def _upload(array, operand):
    stored = storage.to_storage(array.transpose(_order(operand)), operand.precision)
    buffer = machine.allocate(operand.size_bytes)
    buffer[:] = np.ascontiguousarray(stored).reshape(-1).view(np.uint8)
    return buffer


def _download(buffer, operand):
    order = _order(operand)
    stored = buffer.view(storage.dtype_of(operand.precision)).reshape([operand.shape[axis] for axis in order])
    return storage.to_float32(stored, operand.precision).transpose(np.argsort(order))


def _run_steps(steps, memory, arch, read_only):
    for step in steps:
        if isinstance(step, Launch):
            machine.execute(build.compile_kernel(step.kernel, arch), step, memory, read_only=read_only)
        else:
            machine.transform(step, memory)


def results(program, problem, *arrays, arch=90, prepared=False, in_place=False):
    """The operands that the problem writes, as float32, from those that it reads; a None is left out.

    Arrays are indexed as NCHW and KCRS, whatever the problem's layouts. `prepared` runs the filter
    steps apart from the others, as `algosel.prepare` does. `in_place` writes the result over the residual.
    """
    if not can_run(program):
        raise EmulationError("the program uses clusters, which are not emulated")
    slots = {Slot[each.role.upper()]: each for each in problem.operands}
    read_only = [slot for slot, each in slots.items() if not each.written]
    given = zip(read_only, (each for each in arrays if each is not None), strict=True)
    memory = {slot: _upload(array, slots[slot]) for slot, array in given}
    memory |= {slot: machine.allocate(each.size_bytes) for slot, each in slots.items() if each.written}
    if in_place:
        memory[list(slots)[-1]] = memory[Slot.RESIDUAL]
        read_only.remove(Slot.RESIDUAL)
    memory[Slot.SCRATCH] = machine.allocate(program.scratch_bytes)
    memory[Slot.FILTERS] = machine.allocate(program.filter_bytes)
    if prepared:
        visible = Slot.WEIGHT, Slot.SCRATCH, Slot.FILTERS
        _run_steps(program.filter_steps, {slot: memory[slot] for slot in visible}, arch, read_only)
        memory[Slot.SCRATCH][:] = machine.GARBAGE
    _run_steps(program.steps if prepared else program.all_steps, memory, arch, read_only)
    return [_download(memory[slot], each) for slot, each in slots.items() if each.written]


def run(program, problem, *arrays, **how):
    """The large one of the `results`."""
    return results(program, problem, *arrays, **how)[-1]


def operands(problem, rng, positive=False):
    """The two large arrays that it reads, the bias (or None) and any residual, exact in its precision."""

    def draw(shape, scale=1.0):
        values = scale * (rng.random(shape) if positive else rng.standard_normal(shape))
        return storage.to_float32(storage.to_storage(values, problem.precision), problem.precision)

    scale = 8 / problem.terms if positive else problem.terms**-0.5  # outputs where activations bend
    first, second, *others = (each.shape for each in problem.operands if not each.written)
    added = [None] * (not problem.bias or problem.direction == "weight_grad") + [
        draw(each) for each in others
    ]
    return draw(first), draw(second, scale), *added


def _expected(problem, arrays):
    return reference.compute(problem, *(each for each in arrays if each is not None))


def check(problem, candidate, device=H100, *, seed=0, positive=False, prepared=False):
    """Asserts that the candidate is within its error bound on random data, and returns the errors."""
    program, rng = candidate.plan(problem, device), np.random.default_rng(seed)
    found, expected = [], []
    # The bounds hold over 1,024 outputs or more, so draws of a smaller problem are pooled.
    for _ in range(-(-1024 * problem.element_bytes // problem.operands[-1].size_bytes)):
        arrays = operands(problem, rng, positive)
        found += results(program, problem, *arrays, arch=device.arch, prepared=prepared)
        expected += _expected(problem, arrays)
    errors = reference.errors(*(np.concatenate(each, axis=None) for each in (found, expected)))
    bound = reference.error_bound(problem, candidate.family)
    if not errors.within(bound):
        wrong = np.argwhere(~(abs(found[-1] - expected[-1]) <= 4 * bound * abs(expected[-1]).max()))
        raise AssertionError(
            f"{candidate.id} on {problem}: {errors}, bound {bound:g}; {len(wrong)} of {found[-1].size} "
            f"results are off, first at {wrong[:6].tolist()}"
        )
    return errors


def check_exactly(problem, candidate, device=H100, in_place=False):
    """On -1 and 1 every sum is exact, so that a single missing term shows, however few the outputs are."""
    arrays = [each if each is None else np.sign(each) for each in operands(problem, np.random.default_rng(0))]
    found = results(candidate.plan(problem, device), problem, *arrays, arch=device.arch, in_place=in_place)
    for result, exact in zip(found, _expected(problem, arrays), strict=True):
        rounded = storage.to_float32(storage.to_storage(exact, problem.precision), problem.precision)
        np.testing.assert_array_equal(result, rounded, f"{candidate.id} on {problem}")
