"""Every launch that any plan makes keeps to the GPU's limits, from one pixel to tens of gigabytes."""

import math
from dataclasses import astuple, replace

import pytest

from algosel.algorithms.registry import ALGORITHMS, candidates
from algosel.backends.cuda.program import Int64, Launch, Pointer, Slot, TensorMap
from algosel.backends.cuda.structs import words
from algosel.device import H100
from algosel.model.choice.features import DETAIL_SLOTS
from algosel.problem import ELEMENT_BYTES, Problem
from tests.support.depthwise_signals import random_signals
from tests.support.gpus import OTHER_GPUS, T4, candidates_of, in_direction
from tests.support.problems import problems_of_any_size, random_problems, with_depth

PROBLEMS = random_problems(11, 220) + problems_of_any_size(12, 440) + random_signals(13, 20, "forward", H100)
PROBLEMS.append(Problem(n=9000, c=2, h=500, w=500, k=3, r=3, s=3, padding=1, precision="fp16"))
DEVICES = H100, *OTHER_GPUS, replace(H100, workspace_limit=4 << 20), replace(H100, workspace_limit=40 << 30)
MOST_LAUNCHES = 400  # of a plan that is built; longer ones repeat the same chunk


def check_region(pointer, size_bytes, buffers):
    assert 0 <= pointer.offset_bytes <= buffers[pointer.slot] - size_bytes


def check_tensor_map(spec, buffers):
    rank, element_bytes = len(spec.dims), ELEMENT_BYTES[spec.precision]
    assert rank <= 5 and len(spec.strides_bytes) == rank - 1
    assert all(0 < size <= 2**32 for size in spec.dims)
    assert all(stride % 16 == 0 and 0 <= stride < 2**40 for stride in spec.strides_bytes)
    assert spec.pointer.offset_bytes % 16 == 0
    strides = element_bytes, *spec.strides_bytes
    last = sum((size - 1) * stride for size, stride in zip(spec.dims, strides, strict=True))
    check_region(spec.pointer, last + element_bytes, buffers)
    assert spec.steps is None or (len(spec.steps) == rank and all(1 <= step <= 8 for step in spec.steps))
    assert spec.swizzle_bytes in (0, 32, 64, 128)
    row_bytes = spec.box[0] * element_bytes
    assert row_bytes % 16 == 0 and row_bytes <= (spec.swizzle_bytes or row_bytes)
    if spec.corners:
        assert rank in (3, 4, 5) and 0 < spec.box[0] <= 256 and 0 < spec.box[1] <= 1024
        reach = {3: 32768, 4: 128, 5: 16}[rank]
        assert all(-reach <= offset < reach for corner in spec.corners for offset in corner)
    else:
        assert len(spec.box) == rank and all(0 < size <= 256 for size in spec.box)


def check_argument(argument, buffers):
    if isinstance(argument, TensorMap):
        check_tensor_map(argument, buffers)
    elif isinstance(argument, Pointer):
        check_region(argument, 1 if argument.offset_bytes else 0, buffers)
    elif isinstance(argument, Int64):
        assert -(2**63) <= argument.value < 2**63
    elif isinstance(argument, tuple):
        assert all(isinstance(field, int) and -(2**31) <= field < 2**32 for field in words(argument))
    else:
        assert isinstance(argument, float) or (isinstance(argument, int) and -(2**31) <= argument < 2**31)


def check_step(step, buffers, device):
    if not isinstance(step, Launch):
        check_region(step.data, step.data_bytes, buffers)
        check_region(step.work_area, step.work_bytes, buffers)
        assert step.data.offset_bytes % 256 == step.work_area.offset_bytes % 256 == 0
        assert step.data.slot != step.work_area.slot or (
            step.data.offset_bytes + step.data_bytes <= step.work_area.offset_bytes
        )
        assert 0 < step.count * math.prod(step.shape) < 2**31
        return
    assert all(0 < size <= most for size, most in zip(step.grid, (2**31 - 1, 65535, 65535), strict=True))
    assert 0 < step.threads <= 1024
    assert 0 <= step.shared_bytes <= device.shared_bytes
    assert 1 <= step.cluster <= (8 if device.arch >= 90 else 1) and step.grid[0] % step.cluster == 0
    assert device.arch >= 90 or not any(isinstance(argument, TensorMap) for argument in step.arguments)
    for argument in step.arguments:
        check_argument(argument, buffers)


def check_candidate(candidate, problem, device):
    cost = candidate.cost
    *terms, details = astuple(cost)
    assert all(math.isfinite(term) and term >= 0 for term in (*terms, *details)) and cost.time_us > 0
    assert len(details) == len(candidate.algorithm.detail_names) <= DETAIL_SLOTS
    if cost.launches > MOST_LAUNCHES:
        return
    program = candidate.plan(problem, device)
    assert cost.workspace_bytes == program.workspace_bytes
    buffers = {
        Slot.INPUT: problem.input_bytes,
        Slot.WEIGHT: problem.weight_bytes,
        Slot.BIAS: problem.k * problem.element_bytes,
        Slot.OUTPUT: problem.output_bytes,
        Slot.RESIDUAL: problem.residual * problem.operands[-1].size_bytes,
        Slot.SCRATCH: program.scratch_bytes,
        Slot.FILTERS: program.filter_bytes,
    }
    for step in {*program.all_steps, *program.filter_steps, *program.steps}:
        check_step(step, buffers, device)


@pytest.mark.parametrize("algorithm", ALGORITHMS["cuda"], ids=lambda algorithm: algorithm.name)
def test_every_launch_is_legal(algorithm):
    checked, problems = 0, PROBLEMS if 2 in algorithm.scope.ranks else with_depth(PROBLEMS)
    for turn, problem in enumerate(in_direction(problems, *algorithm.scope.directions)):
        if turn % 3 == 0 and algorithm.scope.residual:
            problem = replace(problem, residual=True)
        for device in {H100, DEVICES[turn % len(DEVICES)]}:
            offered = candidates_of(algorithm, problem, device)
            assert len({each.id for each in offered}) == len(offered), f"ids repeat on {problem}"
            for candidate in offered:
                try:
                    check_candidate(candidate, problem, device)
                except Exception as error:
                    error.add_note(
                        f"{candidate.id} on {problem}, {device.key}, limit {device.workspace_limit}"
                    )
                    raise
                checked += 1
    assert checked


@pytest.mark.parametrize("device", [H100, T4], ids=lambda device: device.key)
def test_every_problem_has_a_candidate_that_needs_no_workspace(device):
    device = replace(device, workspace_limit=0)
    for problem in PROBLEMS:
        assert candidates(problem, device)[0], problem


def test_the_problems_pass_the_limits_that_matter():
    assert any(p.c * p.h * p.w > 2**31 for p in PROBLEMS)
    assert any(p.n * p.p * p.q > 2**31 for p in PROBLEMS)
    assert all(
        any(getattr(p, name) > 65535 for p in PROBLEMS) for name in ("n", "c", "k", "h", "w", "groups")
    )
