"""What a function from `prepare` holds: copies of the weights, and calls that rely on them."""

from collections.abc import Hashable
from copy import deepcopy
from typing import Any
from weakref import WeakValueDictionary

from algosel.backends.arrays import common_library, dlpack
from algosel.backends.arrays.library import Array
from algosel.bounded import Bounded
from algosel.dispatch.arguments import Arguments
from algosel.dispatch.call import dense_copy
from algosel.dispatch.dispatcher import Dispatcher
from algosel.dispatch.layouts import suggested_layout
from algosel.dispatch.request import check_without_input, read_filters
from algosel.dispatch.runners import queue_of
from algosel.dispatch.settings import ACTIVE

_CALLS = 64  # kinds of call that are remembered
_STREAMS = 16  # and streams; a forgotten one is only looked after anew


class Prepared:
    def __init__(self, weight: Array, bias: Array | None, arguments: tuple[Any, ...]) -> None:
        lent = dlpack.is_foreign(weight) or dlpack.is_foreign(bias)
        weight, bias = dlpack.borrow("weight", weight), dlpack.borrow("bias", bias)
        self._library = library = common_library(weight=weight, **({} if bias is None else {"bias": bias}))
        weight_view, bias_view = read_filters(library, weight, bias)
        given, rank = Arguments(*arguments).for_weight(weight_view.shape), len(weight_view.shape) - 2
        check_without_input(library, weight_view, given)
        self._arguments = deepcopy(given.bare())  # the caller may go on to change a list
        library.check_memory("weight", weight)
        self._weight = dense_copy(
            library, weight, weight_view.shape, suggested_layout(weight_view, rank), rank
        )
        self._bias = None
        if bias_view is not None:
            library.check_memory("bias", bias)
            self._bias = dense_copy(library, bias, bias_view.shape, "nchw", rank)
        if lent:
            dlpack.finish(self._weight)
        self._dispatcher = Dispatcher(_CALLS, ACTIVE.get(), WeakValueDictionary())
        self._gpu = gpu = weight_view.gpu
        # An allocator orders a block's reuse only behind the work of the stream that it was made for.
        self._streams: Bounded[list[object]] = Bounded(_STREAMS)
        if gpu is not None:
            self._streams.put(queue_of(library.stream(gpu)), [])

    def run(self, x: Array, out: Array | None = None, residual: Array | None = None) -> Array:
        gpu = self._gpu
        if gpu is not None and (stream := self._library.stream(gpu)) not in self._streams:
            self._share_with(queue_of(stream))
        return self._dispatcher.run(x, self._weight, self._bias, self._arguments, ACTIVE.get(), out, residual)

    def _share_with(self, queue: Hashable) -> None:
        if queue not in self._streams:
            copies = (each for each in (self._weight, self._bias) if each is not None)
            self._streams.put(queue, list(map(self._library.share_with_stream, copies)))
