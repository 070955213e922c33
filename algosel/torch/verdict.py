"""What `compare` found, as data and as a table."""

from dataclasses import dataclass

from algosel.report.text import spelled
from algosel.torch.survey import Row
from algosel.units import microseconds

_HEADER = "Module", "Calls", "PyTorch, us", "algosel, us", "Speed-up", "Convolution"


@dataclass(frozen=True, repr=False)
class Verdict:
    rows: tuple[Row, ...]
    pytorch_us: float  # of the whole forward pass
    algosel_us: float
    difference: float | None  # None if the outputs hold no numbers
    relative_difference: float | None  # to the largest magnitude in the same tensor

    @property
    def speed_up(self) -> float:
        return self.pytorch_us / self.algosel_us

    @property
    def convolution_share(self) -> float:
        """Of the time in stock PyTorch. The layers are timed apart, so their sum may exceed the whole."""
        return min(1.0, self._sums_us()[0] / self.pytorch_us)

    def _sums_us(self) -> tuple[float, float]:
        """Of all convolutions, in stock PyTorch and with the switch on."""
        return (
            sum(row.calls * row.pytorch_us for row in self.rows),
            sum(row.calls * (row.algosel_us or row.pytorch_us) for row in self.rows),
        )

    def __repr__(self) -> str:
        return "\n".join([*self._table(), "", self._about_speed(), self._about_outputs()])

    def _table(self) -> list[str]:
        lines = [_HEADER, *map(_cells, self.rows)]
        if self.rows:
            calls = sum(row.calls for row in self.rows)
            lines.append(("All convolutions", f"{calls:,}", *_times(*self._sums_us()), ""))
        lines.append(("Whole model", "", *_times(self.pytorch_us, self.algosel_us), ""))
        first, *widths, _ = (max(map(len, column)) for column in zip(*lines, strict=True))
        return [
            "  ".join([name.ljust(first), *map(str.rjust, figures, widths), words]).rstrip()
            for name, *figures, words in lines
        ]

    def _about_speed(self) -> str:
        if not self.rows:
            return "The model made no convolution that algosel sees; traced and quantised ones are hidden."
        share = f"Convolutions take {self.convolution_share:.0%} of the model's time in PyTorch."
        if not any(row.chosen for row in self.rows):
            return f"{share} algosel runs none of them, so there is nothing to gain."
        return f"{share} With algosel the model runs {self.speed_up:.2f} times as fast."

    def _about_outputs(self) -> str:
        if self.difference is None:
            return "The outputs hold no numbers to compare."
        if not self.difference:
            return "The outputs are equal."
        if self.difference == float("inf"):
            return "The outputs differ in their number or shapes, or in where they are not finite."
        return (
            f"The outputs differ by at most {self.difference:.1e}, "
            f"and by at most {self.relative_difference:.1e} of a tensor's largest value."
        )


def _cells(row: Row) -> tuple[str, ...]:
    """The times are of all the row's calls, so that the columns add up."""
    times = _times(row.calls * row.pytorch_us, row.algosel_us and row.calls * row.algosel_us)
    words = row.call if row.chosen else f"{row.call}: stays with PyTorch ({row.reason})"
    return spelled(row.path) or "(the model)", f"{row.calls:,}", *times, spelled(words)


def _times(pytorch_us: float, algosel_us: float | None) -> tuple[str, str, str]:
    if not algosel_us:
        return microseconds(pytorch_us), "-", "-"
    return microseconds(pytorch_us), microseconds(algosel_us), f"{pytorch_us / algosel_us:.2f}"
