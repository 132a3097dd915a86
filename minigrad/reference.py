"""Every op on its reference implementation in PyTorch ops, with the same signature and on any device."""

import functools
from collections.abc import Callable

from torch.compiler import is_compiling

from minigrad import elementwise, embeddings, indexing, messages, slicing
from minigrad.core.router import force_reference
from minigrad.fusion import items


def _wrap_in_reference[**P, R](op: Callable[P, R]) -> Callable[P, R]:
    @functools.wraps(op, assigned=("__name__", "__qualname__", "__doc__"))
    def reference(*args: P.args, **kwargs: P.kwargs) -> R:
        if is_compiling():
            return op(*args, **kwargs)
        with force_reference():
            return op(*args, **kwargs)

    return reference


gather_rows = _wrap_in_reference(indexing.gather_rows)
scatter_rows = _wrap_in_reference(indexing.scatter_rows)
gather_nd = _wrap_in_reference(indexing.gather_nd)
scatter_nd = _wrap_in_reference(indexing.scatter_nd)
index_select = _wrap_in_reference(indexing.index_select)
index_add = _wrap_in_reference(indexing.index_add)
gather = _wrap_in_reference(indexing.gather)
scatter_add = _wrap_in_reference(indexing.scatter_add)
embedding = _wrap_in_reference(embeddings.embedding)
gather_reduce = _wrap_in_reference(messages.gather_reduce)
slice_rows = _wrap_in_reference(slicing.slice_rows)
split_rows = _wrap_in_reference(slicing.split_rows)
minimum = _wrap_in_reference(elementwise.minimum)
maximum = _wrap_in_reference(elementwise.maximum)
abs = _wrap_in_reference(elementwise.abs)
relu = _wrap_in_reference(elementwise.relu)
sign = _wrap_in_reference(elementwise.sign)
clamp = _wrap_in_reference(elementwise.clamp)
where = _wrap_in_reference(elementwise.where)
select_argmax = _wrap_in_reference(elementwise.select_argmax)
sapply = _wrap_in_reference(items.sapply)


def fuse[**P, R](fn: Callable[P, R]) -> Callable[P, R]:
    """Return `fn` unfused, with the minigrad ops that it calls on the reference implementation."""
    return _wrap_in_reference(fn)
