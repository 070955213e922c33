"""What a tuning found: what its winners gain, and whether its model chooses better on unseen layers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from algosel.model.choice.predictor import Times
from algosel.units import counted, microseconds

FEWEST_PROBLEMS = 8
_STANDARD_ERRORS = 1.65  # a model that is no better passes one time in twenty


@dataclass(frozen=True)
class Verdict:
    """The shares are of the best candidate's speed, as means over `problems` problems."""

    problems: int
    share_in_use: float
    share_tuned: float
    standard_error: float  # of their difference

    @property
    def is_better(self) -> bool:
        return self.share_tuned - self.share_in_use > _STANDARD_ERRORS * self.standard_error


def compare(measured: Sequence[Times], in_use: Sequence[Times], tuned: Sequence[Times]) -> Verdict | None:
    """`measured` is NaN where a candidate did not run. None if there is too little to tell."""
    pairs = [pair for each in zip(measured, in_use, tuned, strict=True) if (pair := _shares(*each))]
    if len(pairs) < FEWEST_PROBLEMS:
        return None
    old, new = np.array(pairs).T
    error = float(np.std(new - old, ddof=1)) / math.sqrt(len(pairs))
    return Verdict(len(pairs), float(old.mean()), float(new.mean()), error)


def _shares(measured: Times, in_use: Times, tuned: Times) -> tuple[float, float] | None:
    old, new = in_use.argmin(), tuned.argmin()
    if np.isfinite(measured).sum() < 2 or math.isnan(measured[old]):
        return None
    # A choice that was never run earns nothing on trust: it is as much slower as the model in use says.
    new_us = measured[old] * in_use[new] / in_use[old] if math.isnan(measured[new]) else measured[new]
    best_us = np.nanmin(measured)
    return best_us / measured[old], best_us / new_us


@dataclass(frozen=True)
class Gain:
    """The time of a workload's problems, each as often as it is counted there."""

    problems: int  # on which both the winner and the model's choice were timed
    improved: int  # of those
    model_us: float  # with the choices of the model that was in use
    winners_us: float


@dataclass(slots=True)
class Outcome:
    device: str  # its key
    device_name: str
    folder: str  # of this machine's own model and winners
    seconds: float = 0.0
    interrupted: bool = False
    measured: int = 0  # timings taken this time
    faults: list[str] = field(default_factory=list)  # examples of candidates that were wrong or failed
    problems: int = 0  # trained on, those of earlier tunings included
    validation: Verdict | None = None
    installed: bool = False
    set_aside: str | None = None  # where the user's own model was moved
    workload_problems: int = 0
    winners: int = 0  # of those
    gain: Gain | None = None

    def __str__(self) -> str:
        lines = [f"{self.device_name}: {counted(self.measured, 'new timing')} in {self.seconds:.0f} s."]
        lines += [f"  {each}" for each in self.faults]
        if self.workload_problems:
            lines.append(self._about_winners())
        if self.gain:
            lines.append(self._about_gain(self.gain))
        if self.interrupted:
            lines.append("Interrupted. The timings are kept, and the next `algosel tune` builds on them.")
        else:
            lines += self._about_model()
        if saved := ["the winners"] * bool(self.winners) + ["the new model"] * self.installed:
            lines.append(f"Saved in {self.folder}: {' and '.join(saved)}.")
            lines.append("`algosel tune --reset` undoes this.")
        if self.set_aside:
            lines.append(f"The model that was there is now in {self.set_aside}, and a reset puts it back.")
        return "\n".join(lines)

    def _about_winners(self) -> str:
        text = f"Measured the winners of {self.winners:,} of {counted(self.workload_problems, 'problem')}"
        return text + ("." if self.winners == self.workload_problems else "; the same command goes on.")

    def _about_gain(self, gain: Gain) -> str:
        scope = "the workload"
        if gain.problems < self.workload_problems:
            scope += f"'s {counted(gain.problems, 'problem')} that could be compared"
        if not gain.improved:
            return f"On {scope} they gain nothing: the model already chose the fastest."
        return (
            f"On {scope} they take {microseconds(gain.winners_us)} us, against {microseconds(gain.model_us)} "
            f"us for the model's choices: {gain.model_us / gain.winners_us:.2f} times as fast, "
            f"by a better choice for {counted(gain.improved, 'problem')}."
        )

    def _about_model(self) -> list[str]:
        if (found := self.validation) is None:
            return ["Too little is measured to judge a new model for other problems. Tune again for more."]
        return [
            f"Trained on {counted(self.problems, 'problem')}. On {found.problems:,} held out in turn, the "
            f"new model reaches {found.share_tuned:.3f} of the best candidate's speed, and the choice so far "
            f"{found.share_in_use:.3f}.",
            "The new model is installed."
            if self.installed
            else "That is not clearly better, so the model stays as it is. Tune again for more timings.",
        ]
