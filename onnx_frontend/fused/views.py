"""Small lowerings that rewrites insert: views that replace copies, and checks that move out of a fused node."""

import math

from torch import Tensor

from minigrad.onnx_frontend.errors import RewriteNotApplicable
from minigrad.onnx_frontend.ops.axes import infer_reshape_shape
from minigrad.onnx_frontend.ops.indexing import KnownIndices, check_known_indices
from minigrad.onnx_frontend.registry import Ints


def select(x: Tensor, *, axis: int, index: int) -> Tensor:
    """A Gather with a constant scalar index, as a view."""
    return x.select(axis, index)


def swap_last_axes(x: Tensor, inner_shape: Ints, outer_shape: Ints, *, allowzero: tuple[int, int]) -> Tensor:
    """Reshape to the 3-d `inner_shape`, swap the last two axes, and reshape to `outer_shape`.

    When that equals `x.mT`, as it usually does, the result is that view. `allowzero` has an entry for each Reshape.
    """
    inner_shape = infer_reshape_shape(x.shape, inner_shape, allowzero[0])
    if x.ndim > 1 and x.numel():
        *batch_shape, row_count, column_count = x.shape
        flattens_batch = inner_shape[1:] == [row_count, column_count] and inner_shape[0] in (-1, math.prod(batch_shape))
        if flattens_batch and list(outer_shape) == [*batch_shape, column_count, row_count]:
            return x.mT
    swapped = x.reshape(inner_shape).permute(0, 2, 1)
    return swapped.reshape(infer_reshape_shape(swapped.shape, outer_shape, allowzero[1]))


def scale_queries(queries: Tensor, factor: Tensor) -> Tensor:
    """Apply a factor of the attention scores to the queries instead.

    Raises:
        RewriteNotApplicable: if `queries` is a vector, so that the scores have no query axis.
    """
    if queries.ndim < 2:
        raise RewriteNotApplicable
    return queries * factor


def check_indices(table: Tensor, indices: Tensor, *, known: KnownIndices = ()) -> Tensor:
    """Return `indices`, after checking those that the host knows against the row count of `table`.

    Raises:
        IndexError: if one is out of bounds.
    """
    check_known_indices(known, table, indices, 0)
    return indices
