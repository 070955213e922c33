"""One kind of call, decided and loaded: brings the arrays into the form that a plan assumes, and runs it."""

from collections.abc import Sequence
from math import gcd

from algosel.backends.arrays import common_library
from algosel.backends.arrays.library import Array, Library, Shape
from algosel.dispatch import runners
from algosel.dispatch.layouts import dense_strides, is_dense
from algosel.dispatch.request import Request
from algosel.errors import warn

_GPU_ALIGNMENT = 16


def dense_copy(library: Library, array: Array, shape: Shape, layout: str) -> Array:
    copy = library.empty(array, shape, dense_strides(shape, layout))
    library.copy(copy, array)
    return copy


class Call:
    """Serves every call whose arrays have the request's views, wherever they lie in memory."""

    def __init__(self, library: Library, request: Request, filters: runners.FilterStore | None) -> None:
        problem = request.problem
        self.request = request
        self._library, self._filters = library, filters
        self._address = library.address
        shape = request.result_shape
        self._new_result = library.allocator(
            request.x, shape, dense_strides(shape, problem.operands[-1].layout)
        )
        self._alignment = problem.element_bytes if request.x.gpu is None else _GPU_ALIGNMENT
        *self._read, self._result = problem.operands
        self._views = [view for view in (request.x, request.w, request.bias) if view]
        self._dense = [
            is_dense(*each) for each in zip(self._views, (each.layout for each in self._read), strict=True)
        ]
        self._all_dense = all(self._dense)
        self._fallbacks: dict[str, runners.Runner] = {}
        # The ranking is not kept: it is many times larger than all the rest.
        self.chosen: str | None = None
        self._runner: runners.Runner = _nothing
        self._workspace_bytes = 0
        if not request.is_empty:
            self._choose()

    def forget_choice(self) -> None:
        """The next run chooses again, for whoever holds this Call."""
        if self.chosen is not None:
            self._runner = self._choose_and_run

    def run(self, arrays: Sequence[Array], out: Array | None = None) -> Array:
        """`arrays` are the operands that the problem reads, in its order."""
        address, like = self._address, arrays[0]
        addresses = [*map(address, arrays)]
        if not self._all_dense or gcd(self._alignment, *addresses) != self._alignment:
            arrays = self._staged(arrays)
            addresses = [*map(address, arrays)]
        y = out if out is not None and self._can_write_to(out, like, addresses) else self._new_result(like)
        addresses.append(address(y))
        try:
            self._runner(like, addresses)
        except self._library.out_of_memory as error:
            # The traceback holds whatever the failed attempt did allocate.
            self._fall_back(error.with_traceback(None), like, addresses)
        if out is None or out is y:
            return y
        self._library.copy(out, y)
        return out

    def _choose(self) -> runners.Runner:
        best = self.request.decide().best
        self._runner = runner = runners.load(self._library, self.request, best, self._filters)
        self.chosen, self._workspace_bytes = best.id, best.cost.workspace_bytes
        return runner

    def _choose_and_run(self, like: Array, addresses: Sequence[int]) -> None:
        self._choose()(like, addresses)

    def _staged(self, arrays: Sequence[Array]) -> list[Array]:
        return [
            array
            if dense and not self._address(array) % self._alignment
            else dense_copy(self._library, array, view.shape, operand.layout)
            for array, view, operand, dense in zip(arrays, self._views, self._read, self._dense, strict=True)
        ]

    def _can_write_to(self, out: Array, like: Array, addresses: Sequence[int]) -> bool:
        """Checks `out`. If it is not what a plan assumes, the result reaches it through a temporary."""
        view = self.request.check_out(common_library(input=like, out=out), out)
        self._library.claim(out)
        start = self._address(out)
        end = start + self._result.size_bytes
        read = zip(addresses, self._read, strict=True)
        overlaps = any(at < end and start < at + operand.size_bytes for at, operand in read)
        return is_dense(view, self._result.layout) and not overlaps and not start % self._alignment

    def _fall_back(self, error: Exception, like: Array, addresses: Sequence[int]) -> None:
        """Goes down the ranking for this call alone: the next one may find the memory free again."""
        too_much = self._workspace_bytes
        for each in self.request.decide().candidates:
            if each.workspace_bytes >= too_much:
                continue
            if each.id not in self._fallbacks:
                self._fallbacks[each.id] = runners.load(
                    self._library, self.request, each.candidate, self._filters
                )
            try:
                self._fallbacks[each.id](like, addresses)
            except self._library.out_of_memory:
                too_much = each.workspace_bytes
            else:
                warn(
                    f"out of memory for the {self._workspace_bytes:,} bytes of workspace of {self.chosen}; "
                    f"ran {each.id} instead. A lower workspace_limit avoids the attempt"
                )
                return
        raise error


def _nothing(like: Array, addresses: Sequence[int]) -> None:
    """All that an empty batch needs."""
