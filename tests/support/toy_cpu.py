"""CPU algorithms that misbehave on request. They are in a module so that a sweep's worker can import them."""

import os
import signal
import time
from dataclasses import dataclass

import numpy as np

from algosel import reference
from algosel.algorithms.contract import FORWARD_2D, Algorithm, Candidate, Cost


@dataclass(frozen=True)
class Behaviour:
    id: str


class Toy(Algorithm):
    family = "direct"
    scope = FORWARD_2D

    def __init__(self, name, *behaviours):
        self.name, self.behaviours = name, behaviours

    def refusal(self, problem, device):
        return None

    def candidates(self, problem, device):
        return [
            Candidate(self, each, self.cost(problem, each, device))
            for each in map(Behaviour, self.behaviours)
        ]

    def cost(self, problem, config, device):
        return Cost(**dict.fromkeys(Cost.__slots__, 1) | {"details": ()})

    def plan(self, problem, config, device):
        def run(arrays):
            if config.id == "raises":
                raise ValueError("no luck")
            if config.id.startswith("dies"):
                os._exit(3)
            if config.id == "hangs":
                time.sleep(60)
            if config.id != "idle":
                read = [arrays[each.role] for each in problem.operands if not each.written]
                written = problem.operands[len(read) :]
                for each, result in zip(written, reference.compute(problem, *read), strict=True):
                    is_off = config.id in ("off", f"off_{each.role}")
                    arrays[each.role][...] = result * (1.01 if is_off else 1)

        return run


class Victim(Toy):
    """Right, but once, on the batch size `n`, it kills its own process or (`whom="parent"`) its parent.

    Each process that runs it leaves a file in `folder`.
    """

    def __init__(self, folder, n, whom="self", behaviours="ab", pause_s=0.0):
        super().__init__("victim", *behaviours)
        self.folder, self.n, self.whom, self.pause_s = folder, n, whom, pause_s

    def plan(self, problem, config, device):
        (self.folder / f"worker-{os.getpid()}").touch()
        if problem.n == self.n and not (self.folder / "killed").exists():
            (self.folder / "killed").touch()
            os.kill(os.getpid() if self.whom == "self" else os.getppid(), signal.SIGKILL)
        time.sleep(self.pause_s)
        return super().plan(problem, config, device)


class Starved(Toy):
    """Its last configuration runs out of memory for as long as the file `flag` exists."""

    def __init__(self, flag):
        super().__init__("starved", "a", "b")
        self.flag = flag

    def plan(self, problem, config, device):
        if config.id == "b" and self.flag.exists():
            np.empty(1 << 62, np.uint8)
        return super().plan(problem, config, device)


def candidates_of(toy):
    return toy.candidates(None, None)
