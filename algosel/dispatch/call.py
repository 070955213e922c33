"""One kind of call, decided and loaded: brings the arrays into the form that a plan assumes, and runs it."""

from collections.abc import Sequence

from algosel.algorithms.contract import Candidate
from algosel.backends.arrays import common_library
from algosel.backends.arrays.library import Array, Library, Shape
from algosel.backends.cuda import background, capture
from algosel.dispatch import readiness, runners
from algosel.dispatch.layouts import dense_strides, is_dense
from algosel.dispatch.request import Request
from algosel.dispatch.settings import compile_mode
from algosel.errors import BackendError, warn
from algosel.problem import ranks

_GPU_ALIGNMENT = 16


def dense_copy(library: Library, array: Array, shape: Shape, layout: str, rank: int) -> Array:
    copy = library.empty(array, shape, dense_strides(shape, layout, rank))
    library.copy(copy, array)
    return copy


def zeros(library: Library, like: Array, shape: Shape, layout: str = "nchw", rank: int = 2) -> Array:
    array = library.empty(like, shape, dense_strides(shape, layout, rank))
    with library.computing(like):
        array[...] = 0
    return array


def extended(library: Library, images: Array, sides: Shape, layout: str) -> Array:
    """With zeros below and to the right. An `output_padding` of a stride or more asks for such pixels."""
    rank = len(sides)
    whole = zeros(library, images, (*images.shape[:-rank], *sides), layout, rank)
    library.copy(whole[..., *map(slice, images.shape[-rank:])], images)
    return whole


class Call:
    """Serves every call whose arrays have the request's views, wherever they lie in memory."""

    def __init__(self, library: Library, request: Request, filters: runners.FilterStore | None) -> None:
        self.request = request
        self._library, self._filters = library, filters
        self._mode = "wait" if request.x.gpu is None else compile_mode(request.settings.compile)
        self._address, self._doubtful_below = library.address, library.doubtful_below
        # A process holds many thousand Calls, and the garbage collector skips tuples of plain values.
        *read, result = (each for each in request.problem.operands if each.role != "residual")
        self._layouts, self._result_layout = tuple(each.layout for each in read), result.layout
        self._read_bytes, self._result_bytes = tuple(each.size_bytes for each in read), result.size_bytes
        shape, rank = request.result_shape, request.rank
        self._new_result = library.allocator(request.x, shape, dense_strides(shape, result.layout, rank))
        self._low_bits = (request.problem.element_bytes if request.x.gpu is None else _GPU_ALIGNMENT) - 1
        self._dense = tuple(is_dense(*each, rank) for each in zip(request.views, self._layouts, strict=False))
        self._sides = ranks.narrowed(read[0].shape, rank)[2:]
        self._is_short = request.x.shape[-rank:] != self._sides
        self._all_dense = all(self._dense) and not self._is_short
        self._residual_is_dense = request.residual and is_dense(request.residual, self._result_layout, rank)
        self._fallbacks: dict[str, runners.Runner | None] = {}  # None if it cannot be loaded
        self.chosen: str | None = None
        self._loaded: runners.Runner = _nothing  # the chosen candidate's
        self._runner: runners.Runner = _nothing  # the same, unless a choice is due
        self._awaited: Sequence[background.Job] = ()  # for a better candidate
        self._workspace_bytes = 0
        if not request.is_empty:
            self._choose()

    def is_ready(self) -> bool:
        """Moves on to a candidate that has been compiled meanwhile. If none is there, `run` would wait."""
        if (awaited := self._awaited) and (all(job.is_done for job in awaited) or self._must_wait()):
            self._choose()
        return self.chosen is not None or not self._awaited

    def forget_choice(self) -> None:
        """The next run chooses again, for whoever holds this Call."""
        if self.chosen is not None:
            self._runner = self._choose_and_run

    def run(
        self,
        like: Array,
        second: Array,
        bias: Array | None,
        out: Array | None = None,
        residual: Array | None = None,
    ) -> Array:
        """The operands that the problem reads, in its order. A loop over them would slow a call by 5%."""
        address, low = self._address, self._doubtful_below
        first_at, second_at, bias_at = address(like), address(second), 0 if bias is None else address(bias)
        if first_at < low or second_at < low or (bias is not None and bias_at < low):
            for name, array in zip(self.request.names, (like, second, bias), strict=False):
                if array is not None:
                    self._library.check_memory(name, array)
        if (first_at | second_at | bias_at) & self._low_bits or not self._all_dense:
            like, second, bias = self._staged(like, second, bias)
            first_at, second_at = address(like), address(second)
            bias_at = 0 if bias is None else address(bias)
        if residual is not None:
            residual = self._staged_residual(residual)
        direct = out is not None and self._can_write_to(out, like, (first_at, second_at, bias_at), residual)
        y = out if direct else self._new_result(like)
        y_at = address(y)
        addresses: tuple[int, ...]
        addresses = (first_at, second_at, y_at) if bias is None else (first_at, second_at, bias_at, y_at)
        if residual is not None:
            addresses = (*addresses[:-1], address(residual), y_at)
        try:
            self._runner(like, addresses)
        except self._library.out_of_memory as error:
            # The traceback holds whatever the failed attempt did allocate.
            self._fall_back(error.with_traceback(None), like, addresses)
        if out is None or out is y:
            return y
        self._library.copy(out, y)
        return out

    def _choose(self) -> None:
        if self._mode == "wait" or (self._mode == "background" and self._must_wait()):
            self._take_best()
            return
        search = readiness.Search(self.request, self._filters is not None, self._mode == "background")
        for candidate, plan in search:
            try:
                runner = runners.load(self._library, self.request, self._filters, candidate, plan)
            except BackendError as error:
                search.failures.append((candidate, str(error)))
                continue
            if search.failures and not search.awaited:
                _warn_of_replacement(*search.failures[0], candidate)
            self._take(candidate, runner, search.awaited)
            return
        if not search.awaited:
            if search.failures:
                raise BackendError(search.failures[0][1])
            raise readiness.NotCompiledError(self.request.problem)
        self._awaited, self._runner = search.awaited, self._run_meanwhile

    def _take(
        self, candidate: Candidate, runner: runners.Runner, awaited: Sequence[background.Job] = ()
    ) -> None:
        self._loaded, self._workspace_bytes = runner, candidate.cost.workspace_bytes
        self.chosen = candidate.id
        self._awaited, self._runner = awaited, self._run_meanwhile if awaited else runner

    def _take_best(self) -> None:
        """If it does not load, the next that does stays the choice: another attempt might compile again."""
        if self._awaited:
            background.COMPILERS.wait(self._awaited)
        best = self.request.choose()
        try:
            self._take(best, self._load(best))
        except BackendError as error:
            for each in self.request.ranking():
                if each.id != best.id and (runner := self._fallback(each)):
                    _warn_of_replacement(best, str(error), each)
                    self._take(each, runner)
                    return
            raise

    def _load(self, candidate: Candidate) -> runners.Runner:
        plan = candidate.plan(self.request.problem, self.request.device)
        if self._mode == "never" and readiness.missing(self.request, plan, self._filters is not None):
            raise readiness.NotCompiledError(self.request.problem)
        return runners.load(self._library, self.request, self._filters, candidate, plan)

    def _fallback(self, candidate: Candidate) -> runners.Runner | None:
        if candidate.id not in self._fallbacks:
            try:
                self._fallbacks[candidate.id] = self._load(candidate)
            except BackendError:
                self._fallbacks[candidate.id] = None
        return self._fallbacks[candidate.id]

    def _must_wait(self) -> bool:
        """A graph would keep a stand-in for good, and a change of candidate changes the bits."""
        library, gpu = self._library, self.request.x.gpu
        return library.wants_same_bits() or (gpu is not None and capture.is_capturing(library.stream(gpu)))

    def _run_meanwhile(self, like: Array, addresses: Sequence[int]) -> None:
        if not self.is_ready():
            self._take_best()
        self._loaded(like, addresses)

    def _choose_and_run(self, like: Array, addresses: Sequence[int]) -> None:
        self._choose()
        self._runner(like, addresses)

    def _staged(self, *arrays: Array | None) -> list[Array]:
        staged, rank = list(arrays), self.request.rank
        for index, (view, layout) in enumerate(zip(self.request.views, self._layouts, strict=False)):
            if index == 0 and self._is_short:
                staged[0] = extended(self._library, arrays[0], self._sides, layout)
            elif not self._dense[index] or self._address(arrays[index]) & self._low_bits:
                staged[index] = dense_copy(self._library, arrays[index], view.shape, layout, rank)
        return staged

    def _staged_residual(self, residual: Array) -> Array:
        at, request = self._address(residual), self.request
        if at < self._doubtful_below:
            self._library.check_memory("residual", residual)
        if self._residual_is_dense and not at & self._low_bits:
            return residual
        return dense_copy(self._library, residual, request.result_shape, self._result_layout, request.rank)

    def _can_write_to(
        self, out: Array, like: Array, addresses: Sequence[int], residual: Array | None
    ) -> bool:
        """Checks `out`. If it is not what a plan assumes, the result reaches it through a temporary."""
        request, dense = self.request, True
        if out is not residual:  # which has been checked and staged
            view = request.check_out(common_library(**{request.names[0]: like}, out=out), out)
            dense = is_dense(view, self._result_layout, request.rank)
        self._library.claim(out)
        start, size_bytes = self._address(out), self._result_bytes
        # A plan reads each value of the residual before it writes that of the result, so the two may be one.
        if residual is not None and 0 < abs(self._address(residual) - start) < size_bytes:
            return False
        for at, read_bytes in zip(addresses, self._read_bytes, strict=False):
            if -size_bytes < start - at < read_bytes:
                return False
        return dense and not start & self._low_bits

    def _fall_back(self, error: Exception, like: Array, addresses: Sequence[int]) -> None:
        """Goes down the ranking for this call alone: the next one may find the memory free again."""
        if self.request.x.gpu is None and self.request.residual and addresses[-2] == addresses[-1]:
            raise error  # a CPU plan allocates as it goes, and may have overwritten part of the residual
        too_much = self._workspace_bytes
        for each in self.request.decide().candidates:
            if each.workspace_bytes >= too_much or not (runner := self._fallback(each.candidate)):
                continue
            try:
                runner(like, addresses)
            except self._library.out_of_memory:
                too_much = each.workspace_bytes
            else:
                warn(
                    f"out of memory for the {self._workspace_bytes:,} bytes of workspace of {self.chosen}; "
                    f"ran {each.id} instead. A lower workspace_limit avoids the attempt"
                )
                return
        raise error


class WeightGradientCall(Call):
    """Its bias is a second result, and an empty batch leaves it zeros to write."""

    def __init__(self, library: Library, request: Request, filters: runners.FilterStore | None) -> None:
        super().__init__(library, request, filters)
        self._new_sums = library.allocator(request.x, (request.problem.k,), (1,))

    def run(
        self,
        like: Array,
        second: Array,
        bias: Array | None,
        out: Array | None = None,
        residual: Array | None = None,
    ) -> Array:
        problem, library = self.request.problem, self._library
        sums = self._new_sums(like) if problem.bias else None
        dw = Call.run(self, like, second, sums, out)
        if self.chosen is None:
            with library.computing(like):
                for each in (dw,) if sums is None else (dw, sums):
                    each[...] = 0
        return dw if sums is None else (dw, sums)


def _warn_of_replacement(failed: Candidate, reason: str, other: Candidate) -> None:
    warn(f"{failed.id} could not be loaded, so {other.id} runs instead: {reason}")


def _nothing(like: Array, addresses: Sequence[int]) -> None:
    """All that an empty batch needs."""
