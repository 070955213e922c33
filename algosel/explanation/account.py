"""One decision, with the reasons for each candidate's time."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

from algosel.decision import Decision, Ranked
from algosel.device import Device
from algosel.explanation import arithmetic, roofline
from algosel.explanation.measuring import Measurement
from algosel.explanation.roofline import Roofline
from algosel.model.choice import store
from algosel.model.explanation.attribution import Attribution, Factor
from algosel.problem import Problem
from algosel.workloads import Layer


@dataclass(frozen=True)
class Account:
    """Where the time of one candidate goes."""

    explanation: "Explanation"
    ranked: Ranked
    place: int  # in the ranking, from 0

    @property
    def algorithm(self) -> str:
        return self.ranked.candidate.algorithm.name

    @property
    def ratio(self) -> float:
        """Its predicted time over the choice's; under 1 only where that is a measured winner."""
        return self.ranked.predicted_us / self.explanation.chosen.ranked.predicted_us

    @property
    def measured_us(self) -> float | None:
        measurement = self.explanation.measurement
        return measurement.time_us(self.ranked.id) if measurement else None

    @property
    def time_us(self) -> float:
        """The best knowledge of it."""
        return self.measured_us or self.ranked.predicted_us

    @property
    def terms_us(self) -> dict[str, float]:
        """Of the estimate. They partly overlap, so they need not add up to it."""
        cost = self.ranked.candidate.cost
        return {"compute": cost.compute_us, "memory": cost.memory_us, "latency": cost.latency_us}

    @property
    def bound(self) -> str:
        terms_us = self.terms_us
        return max(terms_us, key=terms_us.__getitem__)

    @property
    def roofline(self) -> Roofline:
        return roofline.of_candidate(self.ranked.candidate, self.explanation.problem, self.explanation.device)

    @property
    def arithmetic(self) -> str:
        return arithmetic.describe(self.ranked.candidate, self.explanation.problem, self.explanation.device)

    @cached_property
    def factors(self) -> Sequence[Factor]:
        """What turns the estimate into the predicted time; empty if no model did."""
        attribution = None if self.ranked.measured else self.explanation.attribution
        return attribution.factors(self.ranked.id) if attribution else ()

    def to_dict(self, *, contributions: bool) -> dict[str, Any]:
        cost = self.ranked.candidate.cost
        return {
            "id": self.ranked.id,
            "arithmetic": self.arithmetic,
            "launches": int(cost.launches),
            "roofline": self.roofline.to_dict(),
            "bound": self.bound,
            "estimate_us": cost.time_us,
            **{f"{name}_us": time_us for name, time_us in self.terms_us.items()},
            **({"contributions": [asdict(each) for each in self.factors]} if contributions else {}),
        }


@dataclass(eq=False)
class Explanation:
    layer: Layer
    decision: Decision
    device: Device
    is_product: bool = False  # the problem stands for a plain matrix product
    measurement: Measurement | None = None  # set once it is taken

    @property
    def problem(self) -> Problem:
        return self.decision.problem

    @property
    def roofline(self) -> Roofline:
        return roofline.of_problem(self.problem, self.device)

    @cached_property
    def accounts(self) -> list[Account]:
        """Of all candidates, in the decision's order."""
        return [Account(self, each, place) for place, each in enumerate(self.decision.candidates)]

    @cached_property
    def attribution(self) -> Attribution | None:
        folder, ids = self.decision.model_folder, {each.id for each in self.decision.candidates}
        device = self.decision.costed_on or self.device
        return Attribution(store.load(folder), self.problem, device, ids) if folder else None

    @property
    def chosen(self) -> Account:
        return self.accounts[0]

    @property
    def runner_up(self) -> Account | None:
        return self.accounts[1] if len(self.accounts) > 1 else None

    @property
    def highlights(self) -> list[Account]:
        """The choice, the runner-up, the best of each family, and the one that was measured fastest."""
        wanted = {each.family: each.id for each in reversed(self.decision.candidates)}
        ids = {*wanted.values(), self.measurement and self.measurement.fastest}
        return [each for each in self.accounts if each.place < 2 or each.ranked.id in ids]

    def to_dict(self, shown: Sequence[Account], *, contributions: bool) -> dict[str, Any]:
        """The decision's keys, and more."""
        added = {
            "margin": self.runner_up and self.runner_up.ratio,
            "roofline": self.roofline.to_dict(),
            "analysis": [each.to_dict(contributions=contributions) for each in shown],
        }
        measured = {"measurement": self.measurement.to_dict()} if self.measurement else {}
        return self.decision.to_dict() | added | measured


def total_us(layers: Sequence[Explanation]) -> float:
    """Of a network, repeats counted: measured if it was, else predicted."""
    return sum(each.layer.count * each.chosen.time_us for each in layers)


def slowest_first(layers: Sequence[Explanation]) -> list[tuple[int, Explanation]]:
    """With their numbers in the workload, from 1."""
    return sorted(enumerate(layers, start=1), key=lambda pair: -total_us([pair[1]]))
