"""What the readers of whole networks share: the size of the input, and convolutions turned into layers."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from algosel.errors import ArgumentError, FileError, warn
from algosel.problem import LARGEST_SIZE, Problem
from algosel.workloads.layer import Layer, kind_of

Shape = tuple[int, ...]


def parse_shapes(text: str) -> tuple[Shape, ...]:
    """What follows a network's `@`: a batch size, an input's shape, or one shape for each input."""
    if re.fullmatch(r"[0-9]{1,10}([xX,][0-9]{1,10})*", text):
        shapes = tuple(tuple(map(int, each.lower().split("x"))) for each in text.split(","))
        if all(0 < size <= LARGEST_SIZE for shape in shapes for size in shape):
            return shapes
    raise ArgumentError(f"after @ comes a batch size or an input's shape, such as 8x3x224x224; got {text!r}")


class Window(NamedTuple):
    """A number for each axis. `before` and `after` are the padding."""

    stride: Sequence[int]
    before: Sequence[int]
    after: Sequence[int]
    dilation: Sequence[int]


class Network:
    """Collects the convolutions of one pass. Repeats are counted under the name of the first."""

    def __init__(self, source: str) -> None:
        self._source = source
        self._names: dict[Problem, str] = {}
        self._counts: Counter[Problem] = Counter()
        self._left_out: Counter[str] = Counter()
        self._enlarged = 0

    def leave_out(self, kind: str) -> None:
        self._left_out[kind] += 1

    def add(self, name: str, x: Shape, w: Shape, window: Window, groups: int, **mode: Any) -> None:
        """`mode` is the precision and the bias. A 1-D convolution becomes one of height 1."""
        if len(x) == len(w) == 3:
            x, w = (*x[:2], 1, x[2]), (*w[:2], 1, w[2])
            window = Window(
                (1, *window.stride), (0, *window.before), (0, *window.after), (1, *window.dilation)
            )
        if len(x) != 4 or len(w) != 4 or any(len(each) != 2 for each in window):
            raise ArgumentError(f"its attributes do not fit an input of {x} and weights of {w}")
        if w[1] * groups != x[1]:
            raise ArgumentError(f"its weights take {w[1] * groups} channels, but its input has {x[1]}")
        sizes, padding = self._evened(x[2:], w[2:], window)
        mode.update(stride=window.stride, padding=padding, dilation=window.dilation, groups=groups)
        problem = Problem(n=x[0], c=x[1], h=sizes[0], w=sizes[1], k=w[0], r=w[2], s=w[3], **mode)
        self._names.setdefault(problem, name)
        self._counts[problem] += 1

    def layers(self) -> list[Layer]:
        left_out = ", ".join(f"{count} {kind}" for kind, count in self._left_out.items())
        if not self._counts:
            but = f"; it has {left_out}" if left_out else ""
            raise FileError(f"{self._source}: holds no 1-D or 2-D convolution that algosel can run{but}")
        if left_out:
            warn(f"{self._source}: left out {left_out}")
        if self._enlarged:
            warn(
                f"{self._source}: the uneven padding of {self._enlarged} of its convolutions "
                "is counted as part of their input"
            )
        return [Layer(self._names[each], kind_of(each), count, each) for each, count in self._counts.items()]

    def _evened(self, sizes: Shape, taps: Shape, window: Window) -> tuple[Shape, Shape | str]:
        """An input size and a padding that Problem can state, with the same output."""
        reaches = [(count - 1) * gap for count, gap in zip(taps, window.dilation, strict=True)]
        axes = list(zip(sizes, reaches, window.stride, window.before, window.after, strict=True))
        if all(step == 1 and (low, high) == (reach // 2, reach - low) for _, reach, step, low, high in axes):
            return sizes, "same"
        evened = []
        for size, reach, step, low, high in axes:
            last = size - reach - 1  # where the last window starts without padding
            if step < 1 or (last + 2 * low) // step == (last + low + high) // step:
                evened.append((size, low))
            else:
                evened.append((size + abs(high - low), min(low, high)))
        new_sizes, padding = zip(*evened, strict=True)
        self._enlarged += new_sizes != sizes
        return new_sizes, padding
