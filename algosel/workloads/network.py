"""What the readers of whole networks share: the size of the input, and convolutions turned into layers."""

import re
import reprlib
from collections.abc import Sequence
from typing import Any, NamedTuple

from algosel.errors import ArgumentError
from algosel.problem import LARGEST_SIZE, Problem, ranks
from algosel.workloads import transposed
from algosel.workloads.reading import Place, Reading

Shape = tuple[int, ...]


def parse_shapes(text: str) -> tuple[Shape, ...]:
    """What follows a network's `@`: a batch size, an input's shape, or one shape for each input."""
    if re.fullmatch(r"[0-9]{1,10}([xX,][0-9]{1,10})*", text):
        shapes = tuple(tuple(map(int, each.lower().split("x"))) for each in text.split(","))
        if all(0 < size <= LARGEST_SIZE for shape in shapes for size in shape):
            return shapes
    raise ArgumentError(
        "after @ comes a batch size or an input's shape, such as 8x3x224x224, "
        f"with sizes from 1 to {LARGEST_SIZE:,}; got {reprlib.repr(text)}"
    )


class Window(NamedTuple):
    """A number for each axis. `before` and `after` are the padding."""

    stride: Sequence[int]
    before: Sequence[int]
    after: Sequence[int]
    dilation: Sequence[int]


def add(reading: Reading, place: Place, x: Shape, w: Shape, window: Window, groups: int, **mode: Any) -> None:
    """Counts one call. `mode` holds more arguments of Problem. A 1-D convolution becomes one of height 1."""
    x, w, window = _planar(x, w, window)
    if w[1] * groups != x[1]:
        raise ArgumentError(f"its weights take {w[1] * groups} channels, but its input has {x[1]}")
    sizes, padding = _evened(x[2:], w[2:], window)
    mode.update(stride=window.stride, padding=padding, dilation=window.dilation, groups=groups)
    reading.tally(place, Problem(**ranks.widened(ranks.sizes((*x[:2], *sizes), w) | mode, len(sizes))))
    if sizes != x[2:]:
        reading.remark(place, "uneven padding is counted as part of the input")


def add_transposed(
    reading: Reading,
    place: Place,
    x: Shape,
    w: Shape,
    window: Window,
    extra: Sequence[int],
    groups: int,
    **mode: Any,
) -> None:
    """The same for a transposed layer, whose output padding is `extra`."""
    extra = ranks.planar(extra, 0)
    x, w, window = _planar(x, w, window)
    if w[0] != x[1]:
        raise ArgumentError(f"its weights take {w[0]} channels, but its input has {x[1]}")
    padding, output_padding, is_exact = [], [], True
    for step, low, high, more in zip(window.stride, window.before, window.after, extra, strict=True):
        fits = low == high or 0 <= more + low - high < step
        padding.append(low if fits else min(low, high))
        output_padding.append(more + low - high if fits else more)
        is_exact &= fits
    mode.update(stride=window.stride, padding=padding, dilation=window.dilation, groups=groups)
    mode.update(ranks.sizes(x, w), k=w[1] * groups)
    problem = transposed.problem_of(rank=len(x) - 2, transposed=True, output_padding=output_padding, **mode)
    reading.tally(place, problem, transposed.kind_of(problem))
    if not is_exact:
        reading.remark(place, "what uneven padding cuts off is counted as part of the output")


def _planar(x: Shape, w: Shape, window: Window) -> tuple[Shape, Shape, Window]:
    if len(x) == len(w) == 3:
        x, w = (*x[:2], 1, x[2]), (*w[:2], 1, w[2])
        window = Window((1, *window.stride), (0, *window.before), (0, *window.after), (1, *window.dilation))
    if len(x) not in (4, 5) or len(w) != len(x) or any(len(each) != len(x) - 2 for each in window):
        raise ArgumentError(f"its attributes do not fit an input of {x} and weights of {w}")
    return x, w, window


def _evened(sizes: Shape, taps: Shape, window: Window) -> tuple[Shape, Shape | str]:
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
    return new_sizes, padding
