"""What dispatch needs of an array library."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

Array = Any
Shape = tuple[int, ...]
Allocator = Callable[[Array], Array]


@dataclass(frozen=True, slots=True)
class View:
    """An array without its contents or its address."""

    shape: Shape
    strides: tuple[int, ...]  # in elements; -1 for a step that is not a whole number of them
    dtype: str  # as NumPy names it
    gpu: int | None  # None on the host

    @property
    def place(self) -> str:
        return "cpu" if self.gpu is None else f"cuda:{self.gpu}"


def view_of_ndarray(array: Array, gpu: int | None) -> View:
    """For NumPy and CuPy, which count strides in bytes."""
    size = max(array.itemsize, 1)
    strides = tuple(-1 if stride % size else stride // size for stride in array.strides)
    return View(array.shape, strides, str(array.dtype), gpu)


class Library(ABC):
    """`plain_signature`, `address`, `stream` and allocators run on every call, and must be quick."""

    noun: str
    special_functions: str  # the module with `expit` and `ndtr` for its arrays
    out_of_memory: tuple[type[Exception], ...] = (MemoryError,)
    can_pause_capture = False  # a paused graph capture goes on under another id, which an allocator may mind
    doubtful_below = 0  # an array at a lower address needs `check_memory`

    @abstractmethod
    def signature(self, x: Array, w: Array, bias: Array | None) -> Hashable:
        """Equal only for calls that one plan can serve. May raise on anything but this library's arrays."""

    @abstractmethod
    def view(self, name: str, array: Array) -> View: ...

    @abstractmethod
    def empty(self, like: Array, shape: Shape, strides: tuple[int, ...]) -> Array:
        """A dense array with the dtype and device of `like`, from the library's allocator."""

    @abstractmethod
    def copy(self, target: Array, source: Array) -> None: ...

    @abstractmethod
    def address(self, array: Array) -> int:
        """Of its first element."""

    def check_memory(self, name: str, array: Array) -> None:  # noqa: B027 - most arrays cannot lose theirs
        """Raises if the array's memory has been freed."""

    def allocator(self, view: View, shape: Shape, strides: tuple[int, ...]) -> Allocator:
        """`empty` for one shape, like arrays of this view's dtype and device."""
        empty = self.empty
        return lambda like: empty(like, shape, strides)

    def stream(self, gpu: int) -> int:
        """The handle of the library's current stream there."""
        return 0

    def share_with_stream(self, array: Array) -> object:
        """Lets the current stream read a GPU array that was allocated on another.

        Keep the result as long as the array. Once both are gone, the memory outlasts that stream's work.
        """
        return None

    def computing(self, like: Array) -> AbstractContextManager[object]:
        """The context for the library's own arithmetic on arrays such as this one."""
        return nullcontext()

    def allows_tf32(self) -> bool:
        """Whether float32 data on a GPU defaults to TF32."""
        return False

    def claim(self, out: Array) -> None:  # noqa: B027 - most libraries have nothing to do
        """Called before `out` is overwritten. Raises if it must not be."""

    def plain_signature(self, x: Array, w: Array, bias: Array | None) -> Hashable:
        """`signature`, or None unless `admit` would do nothing and `wants_gradient` is false."""
        return self.signature(x, w, bias)

    def admit(self, names: Sequence[str], arrays: Sequence[Array | None]) -> Sequence[Array]:
        """The operands as the library's own convolution would see them. Refuses what cannot be served."""
        return arrays

    def wants_gradient(self, x: Array, w: Array, bias: Array | None, residual: Array | None = None) -> bool:
        return False
