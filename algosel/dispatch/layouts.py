"""Memory order, read from strides and turned into them."""

from itertools import pairwise

from algosel.backends.arrays.library import Shape, View
from algosel.problem import strides


def dense_strides(shape: Shape, layout: str, rank: int = 2) -> tuple[int, ...]:
    """For one sample as for a batch of them. Only the call's `rank` tells the two apart."""
    return strides((1, *shape), layout)[1:] if len(shape) == rank + 1 else strides(shape, layout)


def is_dense(view: View, layout: str, rank: int) -> bool:
    """A dimension of size 1 is never stepped along, so its stride does not matter."""
    wanted = dense_strides(view.shape, layout, rank)
    return view.strides == wanted or all(
        size == 1 or stride == dense
        for size, stride, dense in zip(view.shape, view.strides, wanted, strict=True)
    )


def suggested_layout(view: View, rank: int = 2) -> str:
    """The layout that PyTorch reads into these strides, which need not be dense.

    Here dimensions of size 1 do count: their strides are all that tells the layouts of a 1x1 filter apart.
    """
    shape, steps = view.shape, [abs(stride) for stride in view.strides]
    if len(shape) == rank + 1:  # as `unsqueeze(0)` would make it
        shape, steps = (1, *shape), [shape[0] * steps[0], *steps]
    if rank == 1:  # and `unsqueeze(2)`
        shape, steps = (*shape[:2], 1, shape[2]), [*steps[:2], shape[2] * steps[2], steps[2]]
    outwards = 1, *range(len(shape) - 1, 1, -1), 0
    nested = steps[1] > 0 and all(steps[outer] >= shape[at] * steps[at] for at, outer in pairwise(outwards))
    ambiguous = shape[2] * steps[2] == steps[1]  # one value to an image
    return "nhwc" if nested and not ambiguous and 0 not in shape else "nchw"


def stored_layout(view: View, preferred: str, rank: int) -> str:
    """The layout in which the array can be read as it lies; `preferred` if that is both or neither."""
    other = "nchw" if preferred == "nhwc" else "nhwc"
    return other if is_dense(view, other, rank) and not is_dense(view, preferred, rank) else preferred
