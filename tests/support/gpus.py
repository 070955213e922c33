"""GPUs to plan for, and problems chosen for an algorithm."""

from dataclasses import replace
from functools import cache

from algosel.device import H100
from tests.support.problems import random_problems


def _card(name, arch, processors, shared_kib, threads, cache_mib):
    return replace(
        H100,
        key=name,
        name=name,
        arch=arch,
        processors=processors,
        shared_bytes=shared_kib << 10,
        threads_per_processor=threads,
        cache_bytes=cache_mib << 20,
    )


# The limits are those cards'; the rates stay the H100's.
T4 = _card("t4", 75, 40, 64, 1024, 4)
A100 = _card("a100", 80, 108, 163, 2048, 40)
OTHER_GPUS = (
    T4,
    A100,
    _card("rtx3090", 86, 82, 99, 1536, 6),
    _card("l4", 89, 58, 99, 1536, 48),
    _card("b200", 100, 148, 227, 2048, 126),
    _card("rtx5090", 120, 170, 99, 1536, 96),
)


def candidates_of(algorithm, problem, device=H100):
    """What the registry would offer of one algorithm."""
    if algorithm.refusal(problem, device):
        return []
    costed = algorithm.candidates(problem, device)
    return [each for each in costed if each.cost.workspace_bytes <= device.workspace_limit]


@cache
def _pool():
    return random_problems(seed=2, count=2000, most_flops=8e6)


@cache
def accepted_problems(algorithm, device=H100):
    """Small seeded problems that the algorithm runs on the device."""
    return [problem for problem in _pool() if not algorithm.refusal(problem, device)]
