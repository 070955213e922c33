"""What a tuning did, as data and in words."""

from dataclasses import dataclass, field

from algosel.tuning.verdict import Verdict
from algosel.units import counted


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

    def __str__(self) -> str:
        lines = [f"{self.device_name}: {counted(self.measured, 'new timing')} in {self.seconds:.0f} s."]
        lines += [f"  {each}" for each in self.faults]
        if self.workload_problems:
            lines.append(self._about_winners())
        if self.interrupted:
            lines.append("Interrupted. The timings are kept, and the next `algosel tune` builds on them.")
        else:
            lines += self._about_model()
        if self.installed or self.winners:
            lines.append(f"Saved in {self.folder}; `algosel tune --reset` undoes this.")
        if self.set_aside:
            lines.append(f"The model that was there is now in {self.set_aside}, and a reset puts it back.")
        return "\n".join(lines)

    def _about_winners(self) -> str:
        text = f"Measured the winners of {self.winners:,} of {counted(self.workload_problems, 'problem')}"
        return text + ("." if self.winners == self.workload_problems else "; the same command goes on.")

    def _about_model(self) -> list[str]:
        if (found := self.validation) is None:
            return ["Too little is measured to judge a new model, so none is installed. Tune again for more."]
        return [
            f"Trained on {counted(self.problems, 'problem')}. On {found.problems:,} held out in turn, the "
            f"new model reaches {found.share_tuned:.3f} of the best candidate's speed, and the choice so far "
            f"{found.share_in_use:.3f}.",
            "The new model is installed."
            if self.installed
            else "That is not clearly better, so it is not installed. Another tuning adds to these timings.",
        ]
