"""The calls that stay with PyTorch although algosel could run them. docs/torch.md gives the reasons."""

from algosel.algorithms.cuda.direct_3d import Fallback3d
from algosel.backends.arrays.library import Array
from algosel.dispatch.request import Request

_TENSOR_CORE_ARCH = 80  # the oldest that algosel's tensor-core kernels run on
_NARROW_GROUP = 64  # channels times filters, up to which tensor cores have too little to do
_LARGE_FILTER = 11 * 11  # taps, from which an FFT makes up for the rest


def keeps_backward(x: Array) -> bool:
    """Whether the backward pass of a direct convolution is PyTorch's operator, which is faster on the CPU."""
    return bool(x.is_cpu)


def reason(request: Request, in_onednn: bool) -> str | None:
    """`in_onednn` says whether PyTorch would use its library of CPU kernels."""
    problem = request.problem
    if request.x.gpu is None:
        # Without oneDNN, PyTorch's 16-bit kernels are plain loops, which our forward algorithms beat.
        is_tuned = problem.direction == "forward" and problem.rank == 2
        loses = problem.element_bytes == 4 or in_onednn or not is_tuned
        words = "faster on the CPU"
    elif problem.rank == 3:
        loses = all(isinstance(each.algorithm, Fallback3d) for each in request.ranking())
        words = "faster, as only algosel's slow 3-D fallback takes this layer"
    else:
        dense = problem.group_c * problem.group_k > _NARROW_GROUP
        loses = problem.precision == "fp16" and dense and request.device.arch < _TENSOR_CORE_ARCH
        words = "faster on this GPU, where algosel cannot use the tensor cores"
    if not loses or (problem.r * problem.s >= _LARGE_FILTER and request.choose().family == "fft"):
        return None
    return words
