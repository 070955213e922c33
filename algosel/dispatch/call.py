"""One kind of call, decided and loaded: brings the arrays into the form that a plan assumes, and runs it."""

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
        self._new_result = library.allocator(request.x, shape, dense_strides(shape, problem.layout))
        self._low_bits = (problem.element_bytes if request.x.gpu is None else _GPU_ALIGNMENT) - 1
        self._forms = (request.x, problem.layout), (request.w, problem.weight_layout), (request.bias, "nchw")
        self._dense = [view is None or is_dense(view, layout) for view, layout in self._forms]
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

    def run(self, x: Array, w: Array, bias: Array | None, out: Array | None = None) -> Array:
        address = self._address
        x_at, w_at, bias_at = address(x), address(w), 0 if bias is None else address(bias)
        if not self._all_dense or (x_at | w_at | bias_at) & self._low_bits:
            x, w, bias = self._staged(x, w, bias)
            x_at, w_at, bias_at = address(x), address(w), 0 if bias is None else address(bias)
        if out is not None and self._can_write_directly(x, out, x_at, w_at, bias_at):
            y = out
        else:
            y = self._new_result(x)
        try:
            self._runner(x, x_at, w_at, bias_at, address(y))
        except self._library.out_of_memory as error:
            # The traceback holds whatever the failed attempt did allocate.
            self._fall_back(error.with_traceback(None), x, x_at, w_at, bias_at, address(y))
        if out is None or out is y:
            return y
        self._library.copy(out, y)
        return out

    def _choose(self) -> runners.Runner:
        best = self.request.decide().best
        self._runner = runner = runners.load(self._library, self.request, best, self._filters)
        self.chosen, self._workspace_bytes = best.id, best.cost.workspace_bytes
        return runner

    def _choose_and_run(self, like: Array, *addresses: int) -> None:
        self._choose()(like, *addresses)

    def _staged(self, *operands: Array | None) -> list[Array]:
        return [
            array
            if view is None or (dense and not self._address(array) & self._low_bits)
            else dense_copy(self._library, array, view.shape, layout)
            for array, (view, layout), dense in zip(operands, self._forms, self._dense, strict=True)
        ]

    def _can_write_directly(self, x: Array, out: Array, x_at: int, w_at: int, bias_at: int) -> bool:
        """Checks `out`. If it is not what a plan assumes, the result reaches it through a temporary."""
        problem = self.request.problem
        view = self.request.check_out(common_library(input=x, out=out), out)
        self._library.claim(out)
        start = self._address(out)
        end = start + problem.output_bytes
        bias_bytes = problem.k * problem.element_bytes if problem.bias else 0
        read = (x_at, problem.input_bytes), (w_at, problem.weight_bytes), (bias_at, bias_bytes)
        overlaps = any(at < end and start < at + size for at, size in read)
        return is_dense(view, problem.layout) and not overlaps and not start & self._low_bits

    def _fall_back(self, error: Exception, like: Array, *addresses: int) -> None:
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
                self._fallbacks[each.id](like, *addresses)
            except self._library.out_of_memory:
                too_much = each.workspace_bytes
            else:
                warn(
                    f"out of memory for the {self._workspace_bytes:,} bytes of workspace of {self.chosen}; "
                    f"ran {each.id} instead. A lower workspace_limit avoids the attempt"
                )
                return
        raise error


def _nothing(like: Array, x: int, w: int, bias: int, y: int) -> None:
    """All that an empty batch needs."""
