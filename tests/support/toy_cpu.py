"""CPU algorithms that misbehave on request. They are in a module so that a sweep's worker can import them."""

import os
import time
from dataclasses import dataclass

from algosel import reference
from algosel.algorithms.contract import Algorithm, Cost


@dataclass(frozen=True)
class Behaviour:
    id: str


class Toy(Algorithm):
    family = "direct"

    def __init__(self, name, *behaviours):
        self.name, self.behaviours = name, behaviours

    def refusal(self, problem, device):
        return None

    def configs(self, problem, device):
        return [Behaviour(each) for each in self.behaviours]

    def cost(self, problem, config, device):
        return Cost(**dict.fromkeys(Cost.__slots__, 1) | {"details": ()})

    def plan(self, problem, config, device):
        def run(x, w, bias, out):
            if config.id == "raises":
                raise ValueError("no luck")
            if config.id.startswith("dies"):
                os._exit(3)
            if config.id == "hangs":
                time.sleep(60)
            if config.id != "idle":
                out[...] = reference.convolve(problem, x, w, bias) * (1.01 if config.id == "off" else 1)

        return run
