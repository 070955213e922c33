"""GPUs to plan for, and problems chosen for an algorithm."""

from dataclasses import replace
from functools import cache

from algosel.backends.cuda.hardware import device_of
from algosel.device import H100
from tests.support.depthwise_signals import random_signals
from tests.support.problems import random_problems, with_depth

# Name, arch, multiprocessors, their threads and shared KiB, cache MiB, MHz, the memory's MHz and bus bits.
_CARDS = {
    "v100": ("Tesla V100-SXM2-16GB", 70, 80, 2048, 96, 6, 1530, 877, 4096),
    "t4": ("Tesla T4", 75, 40, 1024, 64, 4, 1590, 5001, 256),
    "a100": ("NVIDIA A100-SXM4-40GB", 80, 108, 2048, 163, 40, 1410, 1215, 5120),
    "a10": ("NVIDIA A10", 86, 72, 1536, 99, 6, 1695, 6251, 384),
    "rtx3090": ("NVIDIA GeForce RTX 3090", 86, 82, 1536, 99, 6, 1695, 9751, 384),
    "rtx4090": ("NVIDIA GeForce RTX 4090", 89, 128, 1536, 99, 72, 2520, 10501, 384),
    "l4": ("NVIDIA L4", 89, 58, 1536, 99, 48, 2040, 6251, 192),
    "l40": ("NVIDIA L40", 89, 142, 1536, 99, 96, 2490, 9001, 384),
    "l40s": ("NVIDIA L40S", 89, 142, 1536, 99, 96, 2520, 9001, 384),
    "h20": ("NVIDIA H20", 90, 78, 2048, 227, 60, 1980, 2619, 6144),
    "b200": ("NVIDIA B200", 100, 148, 2048, 227, 126, 1965, 3996, 7680),
    "thor": ("NVIDIA Thor", 110, 20, 1536, 227, 32, 1575, 0, 0),
    "rtx5090": ("NVIDIA GeForce RTX 5090", 120, 170, 1536, 99, 96, 2407, 14001, 512),
}


def driver_answers(key):
    """A card's name and its attributes, as the driver gives them."""
    name, arch, processors, threads, shared_kib, cache_mib, mhz, memory_mhz, bus_bits = _CARDS[key]
    return name, {
        "COMPUTE_CAPABILITY_MAJOR": arch // 10,
        "COMPUTE_CAPABILITY_MINOR": arch % 10,
        "MULTIPROCESSOR_COUNT": processors,
        "MAX_THREADS_PER_MULTIPROCESSOR": threads,
        "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": shared_kib << 10,
        "L2_CACHE_SIZE": cache_mib << 20,
        "CLOCK_RATE": 1000 * mhz,
        "MEMORY_CLOCK_RATE": 1000 * memory_mhz,
        "GLOBAL_MEMORY_BUS_WIDTH": bus_bits,
    }


def card(key):
    """The device that algosel makes of a card, with that card's own limits and rates."""
    name, attributes = driver_answers(key)
    return replace(device_of(name, attributes.__getitem__), key=key)


OTHER_GPUS = tuple(map(card, ("t4", "a100", "rtx3090", "l4", "b200", "rtx5090")))  # one of each architecture
T4, A100 = OTHER_GPUS[:2]


def candidates_of(algorithm, problem, device=H100):
    """What the registry would offer of one algorithm."""
    if algorithm.refusal(problem, device):
        return []
    costed = algorithm.candidates(problem, device)
    return [each for each in costed if each.cost.workspace_bytes <= device.workspace_limit]


def in_direction(problems, direction):
    epilogue = {"activation": None} if direction == "weight_grad" else {}
    return [replace(each, direction=direction, **epilogue) for each in problems]


@cache
def _pool(direction, rank):
    if rank == 3:
        return in_direction(with_depth(random_problems(seed=2, count=200, most_flops=1e6)), direction)
    signals = random_signals(2, 30, "forward", H100)  # which the random images hardly ever are
    return in_direction([*random_problems(seed=2, count=2000, most_flops=8e6), *signals], direction)


@cache
def accepted_problems(algorithm, device=H100):
    """Small seeded problems that the algorithm runs on the device."""
    (direction,) = algorithm.scope.directions
    return [
        problem
        for problem in _pool(direction, min(algorithm.scope.ranks))
        if not algorithm.refusal(problem, device)
    ]
